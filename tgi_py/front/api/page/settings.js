// The settings form: kept across reloads, checked, and read as the fields of a request.
import { byId } from "./dom.js";
import { Problem } from "./notice.js";
import { load, save } from "./storage.js";

const SLIDERS = ["temperature", "top_p", "repetition_penalty"];
const MAX_COUNT = 2n ** 31n - 1n;
const MAX_SEED = 2n ** 64n - 1n;

const form = byId("settings");
export const fields = form.elements;

/** Fills the form with what was saved, or else with `defaults`. */
export function restoreSettings(defaults) {
  for (const [name, value] of Object.entries({ ...defaults, ...load("settings") })) {
    if (fields[name]) fields[name].value = value;
  }
  byId("key").hidden = !fields.key.value;
  showValues();
  form.oninput = ({ target }) => {
    target.ariaInvalid = null;
    showValues();
    save("settings", Object.fromEntries(new FormData(form)));
  };
}

function showValues() {
  for (const name of SLIDERS) {
    fields[name].previousElementSibling.textContent = Number(fields[name].value).toFixed(2);
  }
  for (const name of ["schema", "tools"]) byId(name).hidden = fields.output.value !== name;
}

export const adapterOption = () => ({ adapter_id: fields.adapter.value.trim() || undefined });

/** The sampling fields of a request. Throws a `Problem` that names a field which is not valid. */
export function samplingOptions() {
  const count = (...given) => {
    const digits = wholeNumber(...given, MAX_COUNT);
    return digits && Number(digits);
  };
  return {
    ...adapterOption(),
    ...Object.fromEntries(SLIDERS.map((name) => [name, Number(fields[name].value)])),
    max_tokens: count("max_tokens", "Max tokens", 1n),
    top_k: count("top_k", "Top-k", 0n),
    seed: wholeNumber("seed", "Seed", 0n, MAX_SEED),
  };
}

/** The fields that give a chat its schema or its tools. Throws as `samplingOptions` does. */
export function outputOptions() {
  if (fields.output.value === "schema") {
    const schema = parse("schema", "The schema");
    return { response_format: { type: "json_schema", json_schema: { name: "answer", schema } } };
  }
  return fields.output.value === "tools" ? { tools: [parse("tools", "The tool list")].flat() } : {};
}

/** A field's digits, or undefined if it is empty. */
function wholeNumber(name, label, least, most) {
  const text = fields[name].value.trim();
  if (!text) return undefined;
  if (/^\d+$/.test(text) && least <= BigInt(text) && BigInt(text) <= most) {
    return String(BigInt(text));
  }
  throw new Problem(`${label} must be a whole number from ${least} to ${most}, or empty.`, name);
}

function parse(name, label) {
  try {
    return JSON.parse(fields[name].value);
  } catch (error) {
    throw new Problem(`${label} is not valid JSON: ${error.message}.`, name);
  }
}
