// The page's modes: which ones a model has, and what each says before its first use.
import { json } from "./api.js";

export const MODES = {
  chat: {
    title: "Try the model",
    introduction: "Chat, or give it a JSON schema or tools in the settings.",
    placeholder: "Send a message",
  },
  complete: {
    title: "Continue a text",
    introduction: "The model gets your text as it is, with no chat template.",
    placeholder: "Begin a text",
  },
  rank: { title: "Rank texts", introduction: "The best match for the query comes first." },
  classify: { title: "Classify texts", introduction: "Each text gets the model's labels." },
};

const IDEAS = {
  text: ["Why is the sky blue?", "Write a haiku about the sea.", "Reverse a string in Python."],
  schema: ["Where is the Eiffel Tower?"],
  tools: ["What is the weather in Oslo?"],
  complete: ["Once upon a time", "The three primary colours are", "def fibonacci(n):"],
};
const SCORING_MODES = { embed: "rank", rerank: "rank", classify: "classify", classify_tokens: "classify" };

/** Messages to try. `output` is the chat's setting of that name. */
export const ideasFor = (mode, output) => IDEAS[mode === "chat" ? output : mode] ?? [];

/** The modes of a model with these of `/info`'s tasks, its main one first. */
export async function modesFor(tasks) {
  const modes = [];
  for (const task of tasks) {
    if (task !== "generate") modes.push(SCORING_MODES[task]);
    else modes.push(...((await hasChatTemplate()) ? ["chat", "complete"] : ["complete"]));
  }
  return modes;
}

function hasChatTemplate() {
  const probe = json("chat_tokenize", { messages: [{ role: "user", content: "Hi" }] });
  return probe.then(() => true, (problem) => problem.status !== 422);
}
