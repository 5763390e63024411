// The message above the composer, which stays in view wherever the page is scrolled.
import { byId } from "./dom.js";

/** An error whose message is written for the user. `field` names the setting to change. */
export class Problem extends Error {
  constructor(message, field) {
    super(message);
    this.field = field;
  }
}

export function showStatus(...parts) {
  byId("problem").textContent = "";
  byId("status").replaceChildren(...parts);
}

export function clearNotice() {
  showStatus();
  for (const input of document.querySelectorAll("[aria-invalid]")) input.ariaInvalid = null;
}

/** Shows a `Problem`, and opens the settings at its field. Any other error is a bug: it is thrown. */
export function showProblem(error) {
  if (!(error instanceof Problem)) throw error;
  clearNotice();
  byId("problem").textContent = error.message;
  if (!error.field) return;
  const input = byId("settings").elements[error.field];
  byId("show-settings").ariaExpanded = input.ariaInvalid = "true";
  input.closest("label").hidden = false;
  input.focus();
}
