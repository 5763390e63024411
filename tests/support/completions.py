"""Greedy requests whose answers can be compared token for token."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor


def body(prompt, count, **parameters):
    parameters = {"max_new_tokens": count, "ignore_eos_token": True, "details": True, **parameters}
    return {"inputs": prompt, "parameters": parameters}


def generate(server, prompt, count, **parameters):
    """Each token as (id, logprob)."""
    reply = server.post("/generate", body(prompt, count, **parameters))
    assert reply.status == 200, reply.text
    return [(token["id"], token["logprob"]) for token in reply.json["details"]["tokens"]]


def stream(server, prompt, count, **parameters):
    return server.stream("/generate_stream", body(prompt, count, **parameters))


def tokens_of(events):
    return [(event["token"]["id"], event["token"]["logprob"]) for event in events]


def at_once(function, items):
    items = list(items)
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def send(server, path, payload):
    """A request that nobody reads the answer of."""
    data = json.dumps(payload).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(data)}\r\n\r\n"
    sock = socket.create_connection(("127.0.0.1", server.port))
    sock.sendall(head.encode() + data)
    return sock
