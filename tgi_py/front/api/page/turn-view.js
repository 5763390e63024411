// Draws a turn: what was sent, then the reasoning, the answer, the calls and a line of facts.
import { make, quietButton } from "./dom.js";
import { drawMarkdown } from "./markdown.js";
import { TokenView } from "./tokens.js";

export class TurnView {
  element = make("article", {});
  #turn;
  #isChat;
  #state;
  #frame = 0;
  #showsTokens;

  #summary = make("summary", {});
  #thoughts = make("div", {});
  #reasoning = make("details", { className: "reasoning" }, this.#summary, this.#thoughts);
  #answer = make("div", { className: "answer" });
  #calls = make("form", { className: "calls" });
  #sendResults = make("button", {}, "Send results");
  #formatted = make("div", {}, this.#reasoning, this.#answer, this.#calls);
  #facts = make("span", {});
  #toggle = quietButton("Probabilities", () => this.#toggleTokens());
  #tokens;

  constructor(turn, mode, { copyRequest, sendResults }) {
    this.#turn = turn;
    this.#isChat = mode === "chat";
    this.#showsTokens = !this.#isChat;
    this.#tokens = new TokenView(this.#isChat ? "" : turn.sent.text);
    this.#calls.onsubmit = (event) => {
      event.preventDefault();
      sendResults(turn.reply.calls.map(({ id, name, result }) => ({ id, name, text: result })));
    };
    const buttons = [this.#toggle, quietButton("Copy as curl", copyRequest)];
    this.element.append(
      ...(this.#isChat ? sentElements(turn.sent) : []),
      this.#formatted,
      this.#tokens.element,
      make("div", { className: "facts" }, this.#facts, ...buttons),
    );
  }

  /** Draws at most once a frame, however fast the tokens come. */
  drawSoon() {
    this.#frame ||= requestAnimationFrame(() => this.draw(this.#state));
  }

  /** `state` is "running", "last" or "past". Only the last turn's calls can be given results. */
  draw(state) {
    cancelAnimationFrame(this.#frame);
    [this.#frame, this.#state] = [0, state];
    const { reply } = this.#turn;
    const isRunning = state === "running";
    const showsTokens = this.#showsTokens && reply.tokens.length > 0;
    this.element.ariaBusy = String(isRunning);
    this.#facts.textContent = isRunning ? "Writing…" : describe(reply);
    this.#toggle.hidden = !reply.tokens.length;
    this.#toggle.ariaPressed = String(showsTokens);
    this.#tokens.element.hidden = !showsTokens;
    this.#formatted.hidden = showsTokens;
    if (showsTokens) return this.#tokens.draw(reply.tokens, !isRunning);

    this.#reasoning.hidden = !reply.reasoning;
    const isThinking = isRunning && !reply.content && !reply.calls.length;
    this.#summary.textContent = isThinking ? "Reasoning…" : "Reasoning";
    this.#thoughts.textContent = reply.reasoning;
    this.#drawAnswer();
    this.#drawCalls(state === "last");
  }

  #toggleTokens() {
    this.#showsTokens = !this.#showsTokens;
    this.draw(this.#state);
    if (this.#showsTokens) this.#tokens.element.focus({ preventScroll: true });
  }

  #drawAnswer() {
    const { sent, options, reply: { content } } = this.#turn;
    if (!this.#isChat) {
      this.#answer.replaceChildren(make("p", {}, make("b", {}, sent.text), content));
    } else if (options.response_format) {
      this.#answer.replaceChildren(make("pre", { className: "json" }, content));
    } else {
      drawMarkdown(this.#answer, content);
    }
  }

  #drawCalls(takesResults) {
    const cards = this.#turn.reply.calls.map((call) => callElement(call, takesResults));
    this.#calls.replaceChildren(...cards, cards.length && takesResults ? this.#sendResults : "");
  }
}

function sentElements({ text, images, results }) {
  const bubble = (...parts) => make("div", { className: "sent" }, ...parts);
  if (results) return results.map(({ name, text }) => bubble(make("small", {}, name), text));
  return [bubble(...images.map((src) => make("img", { src, alt: "An image you sent" })), text)];
}

function callElement(call, takesResult) {
  const head = make("p", {}, "Call ", make("code", {}, call.name));
  const card = make("div", { className: "call" }, head, make("pre", {}, call.arguments));
  if (!takesResult) return card;
  const result = make("textarea", { rows: 2, required: true, value: call.result ?? "" });
  result.oninput = () => (call.result = result.value);
  card.append(make("label", {}, `Result of ${call.name}`, result));
  return card;
}

function describe({ usage, finish }) {
  if (!usage) return "Stopped";
  const cached = usage.prompt_tokens_details.cached_tokens;
  return [
    `${usage.prompt_tokens} tokens in${cached ? ` (${cached} cached)` : ""}`,
    `${usage.completion_tokens} out`,
    ...(finish === "length" ? ["cut off at the limit"] : []),
  ].join(" · ");
}
