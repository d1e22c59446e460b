// Keeps the end of the chat in view, unless the reader has scrolled up.

import { byId } from "./dom.js";

const NEAR_PIXELS = 24;
const scroller = byId("scroller");
let following = true;
let lastTop = 0;

export function scrollToEnd() {
  following = true;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
  byId("to-end").hidden = true;
}

export function startScrolling() {
  scroller.addEventListener("scroll", () => {
    const { scrollTop, scrollHeight, clientHeight } = scroller;
    const gap = scrollHeight - scrollTop - clientHeight;
    // A page that shrank also scrolls up, but stays at its end.
    if (scrollTop < lastTop && gap > 2) following = false;
    else if (gap < NEAR_PIXELS) following = true;
    lastTop = scrollTop;
    byId("to-end").hidden = following;
  });
  const observer = new ResizeObserver(() => following && scrollToEnd());
  observer.observe(byId("flow"));
  observer.observe(scroller);
  // What the reader opens must stay where it was clicked.
  scroller.addEventListener("click", ({ target }) => target.closest("summary") && (following = false));
  byId("to-end").addEventListener("click", () => {
    scrollToEnd();
    byId("input").focus();
  });
}
