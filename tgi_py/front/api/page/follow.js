// Keeps the end of the conversation in view as it grows, unless the reader has scrolled up.
import { byId } from "./dom.js";

const SLACK = 24; // pixels from the end that still count as the end

const scroller = byId("scroller");
let isFollowing = true;
let lastTop = 0;

export function scrollToEnd() {
  isFollowing = true;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

// Only a move upwards stops the following. The distance to the end also grows when the draft does.
scroller.addEventListener("scroll", () => {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  if (scrollHeight - scrollTop - clientHeight < SLACK) isFollowing = true;
  else if (scrollTop < lastTop) isFollowing = false;
  lastTop = scrollTop;
});

const observer = new ResizeObserver(() => isFollowing && scrollToEnd());
for (const id of ["scroller", "chat", "complete"]) observer.observe(byId(id));
