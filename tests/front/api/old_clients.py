"""Run by test_clients.py, in the environment of old-clients.txt."""

import json
import sys

import lorax
import text_generation
from huggingface_hub import InferenceClient
from langchain_community.llms import HuggingFaceTextGenInference

PROMPT = "The capital of France is"
CHAT = [{"role": "user", "content": "What is the capital of France?"}]


def joined(events):
    return "".join(event.token.text for event in events if not event.token.special)


def refusal(call):
    try:
        call()
    except Exception as error:
        return type(error).__name__


def with_text_generation(url):
    client = text_generation.Client(url, timeout=300)
    whole = client.generate(PROMPT, max_new_tokens=4, decoder_input_details=True, top_n_tokens=2)
    best_of = client.generate(PROMPT, max_new_tokens=2, do_sample=True, best_of=2)
    chat = client.chat(CHAT, max_tokens=9, temperature=0, logprobs=True)
    return {
        "whole": whole.generated_text,
        "stream": joined(client.generate_stream(PROMPT, max_new_tokens=4)),
        "chat": chat.choices[0].message.content,
        "others": len(best_of.details.best_of_sequences),
        "refusal": refusal(lambda: client.generate(PROMPT, top_n_tokens=99)),
    }


def with_old_hub(url):
    client = InferenceClient(url)
    chunks = client.chat_completion(CHAT, max_tokens=9, temperature=0, stream=True)
    return {
        "whole": client.text_generation(PROMPT, max_new_tokens=4, return_full_text=False),
        "stream": "".join(client.text_generation(PROMPT, max_new_tokens=4, stream=True)),
        "chat": "".join(chunk.choices[0].delta.content for chunk in chunks),
    }


def with_langchain(url):
    llm = HuggingFaceTextGenInference(inference_server_url=url, max_new_tokens=4, top_k=1)
    return {"whole": llm.invoke(PROMPT), "stream": "".join(llm.stream(PROMPT))}


def with_lorax(url, adapter):
    client = lorax.Client(url, timeout=300)
    adapted = {"max_new_tokens": 4, "adapter_id": adapter, "adapter_source": "local"}
    merge = lorax.MergedAdapters(
        ids=[adapter] * 2, weights=[1, 1], merge_strategy="ties", density=1
    )
    merged = adapted | {"adapter_id": None, "merged_adapters": merge}
    whole = client.generate(PROMPT, max_new_tokens=4, return_k_alternatives=2)
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    shaped = client.generate(PROMPT, response_format={"type": "json_object", "schema": schema})
    return {
        "whole": whole.generated_text,
        "stream": joined(client.generate_stream(PROMPT, max_new_tokens=4)),
        "alternatives": len(whole.details.tokens[0].alternative_tokens),
        "adapted": client.generate(PROMPT, **adapted).generated_text,
        "adapted stream": joined(client.generate_stream(PROMPT, **adapted)),
        "merged": client.generate(PROMPT, **merged).details.generated_tokens,
        "shaped": json.loads(shaped.generated_text),
        "refusal": refusal(
            lambda: client.generate(PROMPT, **adapted | {"adapter_id": adapter + "x"})
        ),
    }


if __name__ == "__main__":
    tgi_url, lorax_url, adapter = sys.argv[1:]
    results = {
        "text-generation": with_text_generation(tgi_url),
        "huggingface_hub": with_old_hub(tgi_url),
        "langchain": with_langchain(tgi_url),
        "lorax": with_lorax(lorax_url, adapter),
    }
    print(json.dumps(results))
