"use strict";

const COPIED_FOR_MS = 2000;

async function copy(button) {
  const text = button.previousElementSibling;
  button.dataset.label ??= button.textContent;
  try {
    await navigator.clipboard.writeText(text.textContent);
    button.textContent = "Copied";
  } catch {
    // A page that is served without HTTPS has no clipboard.
    getSelection().selectAllChildren(text);
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
  setTimeout(() => (button.textContent = button.dataset.label), COPIED_FOR_MS);
}

// A traceback ends with what matters.
function scrollTracebacks(within) {
  for (const text of within.querySelectorAll("details pre")) text.scrollTop = text.scrollHeight;
}

document.addEventListener("click", (event) => {
  if (event.target.matches("button.copy")) copy(event.target);
});
scrollTracebacks(document);
