// A reader who is at the end of the messages stays there, since that is where a request's buttons are.
import { $ } from "./dom.js";

const NEAR = 40;  // pixels
const log = $("#log");
let height = 0;

const isAtEnd = (visible) => log.scrollHeight - log.scrollTop - visible < NEAR;
export const toEnd = () => (log.scrollTop = log.scrollHeight);

/** Make a change that may lengthen the messages. */
export function keepingEnd(change) {
  const before = log.scrollHeight, wasAtEnd = isAtEnd(log.clientHeight);
  change();
  if (wasAtEnd && log.scrollHeight !== before) toEnd();
}

// A notice, a picked file or a phone's keyboard takes room from the messages.
new ResizeObserver(() => {
  if (log.clientHeight < height && isAtEnd(height)) toEnd();
  height = log.clientHeight;
}).observe(log);
