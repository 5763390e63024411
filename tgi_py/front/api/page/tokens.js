// An answer as the model wrote it: each token tinted by its probability, with its alternatives.
import { bar, byId, make, percent } from "./dom.js";

const STEPS = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity };
const HELP = "Darker is less likely. Point at a token, tap it or use ← → for its alternatives.";

const tip = byId("tip");
let current = null; // the element whose alternatives are on show
let isPinned = false; // by a click, a tap or a key: the pointer then does not change `current`

export class TokenView {
  #text = make("p", {});
  #spans = [];
  #numDrawn = 0;
  element = make(
    "div",
    { className: "tokens", tabIndex: 0, role: "group", ariaLabel: "Tokens" },
    this.#text,
    make("small", {}, HELP),
  );

  constructor(prompt) {
    this.#text.append(make("b", {}, prompt));
    this.element.onkeydown = (event) => this.#move(event);
    this.element.onblur = () => this.#spans.includes(current) && hide();
  }

  /** Draws the tokens that are new. Those that spell one character together share an element. */
  draw(tokens, isFinal) {
    for (let end = this.#numDrawn + 1; end <= tokens.length; end++) {
      const parts = tokens.slice(this.#numDrawn, end);
      const bytes = parts.flatMap((part) => part.bytes);
      const endsInCharacter = decode(bytes, { stream: true }) !== decode(bytes);
      if (endsInCharacter && !(isFinal && end === tokens.length)) continue;
      this.#spans.push(this.#text.appendChild(tokenElement(decode(bytes), parts)));
      this.#numDrawn = end;
    }
  }

  #move(event) {
    if (!(event.key in STEPS) || event.altKey || event.metaKey || !this.#spans.length) return;
    event.preventDefault();
    const index = this.#spans.indexOf(current) + STEPS[event.key];
    const span = this.#spans[Math.max(0, Math.min(index, this.#spans.length - 1))];
    span.scrollIntoView({ block: "nearest" });
    show(span, true);
  }
}

function decode(bytes, options) {
  return new TextDecoder("utf-8", { ignoreBOM: true }).decode(Uint8Array.from(bytes), options);
}

const probability = (parts) => Math.exp(parts.reduce((sum, part) => sum + part.logprob, 0));

function tokenElement(text, parts) {
  const element = make("span", { className: "token", parts }, text);
  element.style.setProperty("--doubt", 1 - probability(parts));
  element.onclick = () => show(element, true);
  element.onpointerenter = ({ pointerType }) => {
    if (pointerType === "mouse" && !isPinned) show(element, false);
  };
  element.onpointerleave = () => isPinned || hide();
  return element;
}

function show(element, pins) {
  hide();
  [current, isPinned] = [element, pins];
  const { parts } = element;
  const total = `${element.textContent} is ${parts.length} tokens: ${percent(probability(parts))}`;
  tip.replaceChildren(parts.length > 1 ? make("p", {}, total) : "", ...parts.map(alternatives));
  element.classList.add("current");
  tip.classList.toggle("pinned", pins);
  place();
}

function hide() {
  current?.classList.remove("current");
  [current, isPinned, tip.hidden] = [null, false, true];
}

/** Puts the tip beside its token, and hides it while that is scrolled out of view. */
function place() {
  if (!current) return;
  const [box, view] = [current, byId("scroller")].map((each) => each.getBoundingClientRect());
  tip.hidden = box.bottom <= view.top || box.top >= view.bottom;
  const fitsBelow = box.bottom + tip.offsetHeight + 16 < innerHeight;
  tip.style.top = `${fitsBelow ? box.bottom + 8 : Math.max(box.top - tip.offsetHeight - 8, 8)}px`;
  tip.style.left = `${Math.min(box.left, innerWidth - tip.offsetWidth - 8)}px`;
}

function alternatives(token) {
  const ranked = [token, ...token.others].sort((a, b) => b.logprob - a.logprob);
  const rows = ranked.map((entry) => {
    const row = bar(spell(entry.bytes), percent(probability([entry])), probability([entry]));
    row.classList.toggle("chosen", entry === token);
    return row;
  });
  return make("div", {}, ...rows);
}

/** A token's text with its white space made visible, or the bytes of part of a character. */
function spell(bytes) {
  const text = decode(bytes);
  if (text.includes("\ufffd")) return bytes.map((byte) => `<${byte.toString(16)}>`).join("");
  return text.replaceAll(" ", "·").replaceAll("\n", "↵");
}

byId("scroller").addEventListener("scroll", place);
addEventListener("resize", place);
addEventListener("keydown", ({ key }) => key === "Escape" && hide());
addEventListener("click", ({ target }) => target.closest(".token, #tip") || hide());
tip.onmousedown = (event) => event.preventDefault(); // the tokens keep the focus, so it stays open
