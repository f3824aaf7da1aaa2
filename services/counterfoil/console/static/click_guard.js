// Ignores a repeated click that lands on a form button of the next page, which the operator did not choose.
// console.css blocks the first second after a page is painted. This script covers slower repeats, and is loaded
// without `defer` so that it runs before any button exists.
"use strict";

const CLICK_STORAGE_KEY = "counterfoil-last-click";
const SAME_POSITION_RADIUS_PX = 16;

// The position of the previous page's last click, until the pointer leaves it. Null if storage is blocked.
let previousClick = null;
try {
  previousClick = JSON.parse(sessionStorage.getItem(CLICK_STORAGE_KEY));
  sessionStorage.removeItem(CLICK_STORAGE_KEY);
} catch {}
let isSubmitting = false;

function isAtPreviousClick({ clientX, clientY }) {
  return previousClick !== null && Math.hypot(clientX - previousClick.x, clientY - previousClick.y) <= SAME_POSITION_RADIUS_PX;
}

addEventListener("pointermove", (event) => {
  if (!isAtPreviousClick(event)) previousClick = null;
});
addEventListener("wheel", () => (previousClick = null), { passive: true });
addEventListener("submit", () => (isSubmitting = true));

addEventListener("click", (event) => {
  // `detail` is the click count, which is 0 for the keyboard.
  if (event.detail === 0) return;
  try {
    sessionStorage.setItem(CLICK_STORAGE_KEY, JSON.stringify({ x: event.clientX, y: event.clientY }));
  } catch {}
  const isRepeat = event.detail > 1 || isAtPreviousClick(event);
  const isIgnored = isRepeat && event.target.closest("form[method=post] button") !== null;
  if (isIgnored) {
    event.preventDefault();
    // The operator sees the warning, so the next single click is a choice.
    if (event.detail === 1) previousClick = null;
  }
  const warning = document.getElementById("ignored-click");
  if (warning) warning.hidden = !isIgnored || isSubmitting;
});
