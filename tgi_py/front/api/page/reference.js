// Draws the OpenAPI document, with a way to try each route.
import { byId, make, send, showModel, textOf } from "./common.js";

const BOUNDS = { minimum: "≥", exclusiveMinimum: ">", maximum: "≤", maxItems: "at most" };
const NO_REAL_BOUND = 2 ** 31 - 1;

const api = await (await send("GET", "api-doc/openapi.json")).json();

const resolve = (schema) => api.components.schemas[schema.$ref?.split("/").pop()] ?? schema;
const options = (schema) => schema.anyOf?.filter(({ type }) => type !== "null") ?? [schema];

function typeName(schema) {
  if (schema.anyOf) return options(schema).map(typeName).join(" or ");
  const { enum: values, title, type, items } = resolve(schema);
  if (values) return values.map((value) => JSON.stringify(value)).join(" | ");
  const bounds = Object.entries(BOUNDS)
    .filter(([key]) => schema[key] < NO_REAL_BOUND)
    .map(([key, sign]) => `${sign} ${schema[key]}`);
  const name = items ? `[${typeName(items)}]` : (title ?? type ?? "any");
  return [name, ...bounds].join(", ");
}

/** The objects that a value of this schema may be, or hold in a list. */
function objects(schema) {
  return options(schema)
    .map(resolve)
    .flatMap((one) => (one.items ? objects(one.items) : one.properties ? [one] : []));
}

/** Sets off what is between backticks as code. */
function prose(text) {
  const parts = text.split("`").map((part, index) => (index % 2 ? make("code", {}, part) : part));
  return make("p", {}, ...parts);
}

function field(name, schema, required) {
  const description = options(schema).find((one) => one.description)?.description;
  const parts = [name && make("code", {}, name), make("span", {}, typeName(schema))];
  if (required) parts.push(make("em", {}, "required"));
  if (description ?? schema.description) parts.push(prose(description ?? schema.description));
  const inner = objects(schema);
  if (!inner.length) return make("div", { className: "field" }, ...parts);
  const summary = make("summary", { className: "field" }, ...parts);
  return make("details", {}, summary, ...inner.map((one) => fields(one, required !== undefined)));
}

function fields({ description, properties, required = [] }, isRequest) {
  const names = [...new Set([...(isRequest ? required : []), ...Object.keys(properties)])];
  const mark = (name) => (isRequest ? required.includes(name) : undefined);
  const rows = names.map((name) => field(name, properties[name], mark(name)));
  return make("div", {}, description ? prose(description) : "", ...rows);
}

function trial(method, path, example) {
  const text = JSON.stringify(example, null, 2);
  const address = make("input", { value: path, ariaLabel: "Path", hidden: !path.includes("{") });
  const body = make("textarea", { ariaLabel: "Body", spellcheck: false, hidden: !example });
  if (example) Object.assign(body, { value: text, rows: text.split("\n").length });
  const result = make("pre", {});

  async function run() {
    result.textContent = "…";
    const sent = { body: body.value || undefined, key: byId("key").value };
    const response = await send(method, `.${address.value}`, sent);
    result.textContent = `${response.status} ${response.statusText}\n\n`;
    if (response.headers.get("Content-Type") === "application/json") {
      result.append(JSON.stringify(await response.json(), null, 2));
    } else {
      for await (const part of textOf(response)) result.append(part);
    }
  }

  function showCurl() {
    const quoted = (word) => `'${word.replaceAll("'", "'\\''")}'`;
    const words = [`curl -N -X ${method} ${quoted(new URL(`.${address.value}`, location).href)}`];
    if (byId("key").value) words.push('-H "Authorization: Bearer $API_KEY"');
    if (example) words.push("-H 'Content-Type: application/json'");
    if (example) words.push(`-d ${quoted(body.value.replace(/\n\s*/g, " "))}`);
    result.textContent = words.join(" \\\n  ");
  }

  const onclick = () => run().catch((error) => (result.textContent = error.message));
  const buttons = [
    make("button", { onclick }, "Send"),
    make("button", { className: "quiet", onclick: showCurl }, "As curl"),
  ];
  return make("div", { className: "trial" }, address, body, ...buttons, result);
}

const label = (method, path) => [
  make("span", { className: `method ${method}` }, method.toUpperCase()),
  path,
];

function article(method, path, { operationId, summary, requestBody, responses }) {
  const text = make("div", {}, make("h2", {}, ...label(method, path)), prose(summary));
  const request = requestBody?.content["application/json"];
  if (request) {
    const shapes = options(request.schema);
    const rows = shapes.map((shape) => field("", shape, false));
    text.append(make("h3", {}, "Request"));
    text.append(...(rows.length > 1 ? rows : [fields(resolve(shapes[0]), true)]));
  }
  for (const [media, { schema }] of Object.entries(responses[200].content)) {
    text.append(make("h3", {}, media === "text/event-stream" ? "Events" : "Reply"));
    text.append(...options(schema).map((shape) => field("", shape)));
  }
  const tryIt = trial(method.toUpperCase(), path, request?.example);
  return make("article", { id: operationId }, text, tryIt);
}

for (const { name } of api.tags) {
  byId("contents").append(make("h2", {}, name));
  for (const [path, methods] of Object.entries(api.paths)) {
    for (const [method, operation] of Object.entries(methods)) {
      if (!operation.tags.includes(name)) continue;
      const link = { href: `#${operation.operationId}`, title: path };
      byId("contents").append(make("a", link, ...label(method, path)));
      document.querySelector("main").append(article(method, path, operation));
    }
  }
}
byId(location.hash.slice(1))?.scrollIntoView();
await showModel();
