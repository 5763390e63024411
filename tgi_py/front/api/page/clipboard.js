// Copies text, on any origin.
import { make } from "./dom.js";
import { showStatus } from "./notice.js";

/** `navigator.clipboard` is missing on plain HTTP, which is how most servers are reached. */
export function copy(text, confirmation) {
  const focused = document.activeElement;
  const source = make("textarea", { value: text, readOnly: true, className: "offscreen" });
  document.body.append(source);
  source.select();
  const isCopied = document.execCommand("copy");
  source.remove();
  focused.focus({ preventScroll: true });
  showStatus(isCopied ? confirmation : "This browser does not let the page copy.");
}
