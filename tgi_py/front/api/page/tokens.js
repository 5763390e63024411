// A token on the page: tinted by its probability, with its alternatives under the pointer.
import { byId, make } from "./common.js";

const tip = byId("tip");

/** `score` is {token, logprob, top_logprobs: [{token, logprob}]}. */
export function tokenElement(text, score) {
  const element = make("span", { className: "token" }, text);
  element.style.setProperty("--doubt", 1 - Math.exp(score.logprob));
  element.onpointerenter = () => showAlternatives(element, score);
  element.onpointerleave = () => (tip.hidden = true);
  return element;
}

function showAlternatives(element, score) {
  const others = score.top_logprobs.filter((other) => other.token !== score.token);
  const ranked = [score, ...others].sort((a, b) => b.logprob - a.logprob);
  tip.replaceChildren(...ranked.map((entry) => row(entry, entry === score)));
  tip.hidden = false;
  const box = element.getBoundingClientRect();
  const fitsBelow = box.bottom + tip.offsetHeight + 16 < innerHeight;
  tip.style.top = `${fitsBelow ? box.bottom + 8 : box.top - tip.offsetHeight - 8}px`;
  tip.style.left = `${Math.min(box.left, innerWidth - tip.offsetWidth - 8)}px`;
}

function row({ token, logprob }, chosen) {
  const percent = 100 * Math.exp(logprob);
  const element = make(
    "div",
    { className: chosen ? "chosen" : "" },
    make("span", {}, token.replaceAll(" ", "·").replaceAll("\n", "↵")),
    make("span", {}, percent < 0.05 ? "<0.1%" : `${percent.toFixed(1)}%`),
  );
  element.style.setProperty("--share", `${percent}%`);
  return element;
}
