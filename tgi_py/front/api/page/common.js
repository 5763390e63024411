// What both pages need. Addresses are relative, so the pages also work under a proxy's prefix.

export const byId = (id) => document.getElementById(id);

/** Strings among the children become text, never markup. */
export function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function send(method, path, { body, key, signal } = {}) {
  const headers = {};
  if (body) headers["Content-Type"] = "application/json";
  if (key) headers.Authorization = `Bearer ${key}`;
  return fetch(path, { method, headers, body, signal });
}

export async function* textOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let part = await reader.read(); !part.done; part = await reader.read()) yield part.value;
}

/** Names the model in the header, and returns `/info`. */
export async function showModel() {
  const info = await (await send("GET", "info")).json();
  byId("model").textContent = [info.model_id, info.model_device_type, info.model_dtype].join(" · ");
  return info;
}
