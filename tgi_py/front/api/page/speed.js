// The speed of one answer, as this browser sees it.
import { byId } from "./dom.js";

const WINDOW = 8; // tokens that each point of the line averages over
const POINTS = 120;

export class Speed {
  #began = performance.now();
  #arrivals = [];
  #rates = [];

  constructor() {
    for (const id of ["rate", "wait", "count"]) byId(id).textContent = "–";
    this.#draw();
  }

  addToken() {
    const now = performance.now();
    const count = this.#arrivals.push(now);
    const first = this.#arrivals[0];
    byId("count").textContent = count;
    byId("wait").textContent = Math.round(first - this.#began);
    if (now > first) byId("rate").textContent = Math.round((1000 * (count - 1)) / (now - first));
    if (count > WINDOW) {
      this.#rates.push(WINDOW / Math.max(now - this.#arrivals.at(-1 - WINDOW), 1));
      this.#draw();
    }
  }

  #draw() {
    const rates = this.#rates.slice(-POINTS);
    const [step, most] = [POINTS / Math.max(rates.length - 1, 1), Math.max(...rates)];
    const points = rates.map((rate, index) => `${index * step},${30 - (24 * rate) / most}`);
    byId("pace").firstElementChild.setAttribute("points", points.join(" "));
  }
}
