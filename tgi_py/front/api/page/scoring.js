// The form for models that score texts: embedders and rerankers rank them, classifiers label them.
import { json } from "./api.js";
import { copyAsCurl } from "./curl.js";
import { bar, byId, make, percent } from "./dom.js";
import { clearNotice, Problem, showProblem } from "./notice.js";
import { adapterOption } from "./settings.js";
import { load, save } from "./storage.js";

const MAX_LABELS = 5;
const RANKING = {
  query: "Why is the sky blue?",
  texts: [
    "Cats purr when they are content.",
    "The sea looks blue on a clear day.",
    "Air scatters blue light more than red, which gives the sky its colour.",
  ].join("\n"),
};

// For each of `/info`'s tasks: a sample, its request, and the rows that show the reply.
const TASKS = {
  embed: {
    sample: RANKING,
    request: (query, texts) => ["similarity", { inputs: { source_sentence: query, sentences: texts } }],
    rows: (cosines, texts) => ranked(cosines.map((score, index) => ({ score, index })), texts),
  },
  rerank: {
    sample: RANKING,
    request: (query, texts) => ["rerank", { query, texts }],
    rows: ranked,
  },
  classify: {
    sample: { texts: "What a lovely sky!\nThe train was late again." },
    request: (_, texts) => ["predict", { inputs: texts.map((text) => [text]), top_k: MAX_LABELS }],
    rows: (predictions, texts) => predictions.map((labels, index) => labelled(texts[index], labels)),
  },
  classify_tokens: {
    sample: { texts: "Ada Lovelace lived in London." },
    request: (_, texts) => ["classify_batch", { inputs: texts }],
    rows: (found, texts) => found.map((entities, index) => marked(texts[index], entities)),
  },
};

const form = byId("scoring");
const { query, texts, run, curl } = form.elements;

export function startScoring(task) {
  const { sample, request, rows } = TASKS[task];
  const saved = load(task) ?? sample;
  [query.value, texts.value] = [saved.query ?? "", saved.texts];
  byId("query").hidden = !sample.query;
  run.textContent = sample.query ? "Rank" : "Classify";
  let latest = null; // the lines whose results are awaited

  function read() {
    const lines = texts.value.split("\n").filter((line) => line.trim());
    if (sample.query && !query.value.trim()) throw new Problem("Write a query first.");
    if (!lines.length) throw new Problem("Write at least one text first.");
    const [path, body] = request(query.value, lines);
    return { path, body: { ...body, ...adapterOption() }, lines };
  }

  async function score() {
    const { path, body, lines } = read();
    clearNotice();
    latest = lines;
    const reply = await json(path, body);
    if (latest !== lines) return;
    byId("scores").replaceChildren(...rows(reply, lines).map((row) => make("li", {}, row)));
    byId("scores").scrollIntoView({ block: "nearest" });
  }

  async function copyRequest() {
    const { path, body } = read();
    copyAsCurl(path, body);
  }

  form.onsubmit = (event) => {
    event.preventDefault();
    score().catch(showProblem);
  };
  form.oninput = () => {
    latest = null;
    byId("scores").replaceChildren(); // they belong to other texts
    save(task, { query: query.value, texts: texts.value });
  };
  curl.onclick = () => copyRequest().catch(showProblem);
}

function ranked(scores, texts) {
  const best = scores.toSorted((a, b) => b.score - a.score);
  return best.map(({ index, score }) => bar(texts[index], score.toFixed(3), score));
}

function labelled(text, labels) {
  const rows = labels.map(({ label, score }) => bar(label, percent(score), score));
  return make("div", {}, make("p", {}, text), ...rows);
}

function marked(text, entities) {
  const characters = [...text]; // the server counts code points, not UTF-16 units
  const line = make("p", {});
  let drawn = 0;
  for (const { start, end, entity_group, score } of entities) {
    const word = characters.slice(Math.max(start, drawn), end).join("");
    const label = make("small", {}, `${entity_group} ${percent(score)}`);
    line.append(characters.slice(drawn, start).join(""), make("mark", {}, word, label));
    drawn = end;
  }
  line.append(characters.slice(drawn).join(""));
  return line;
}
