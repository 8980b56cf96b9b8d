"use strict";

const collator = new Intl.Collator("en", { numeric: true });

function sortBy(header) {
  const body = header.closest("table").tBodies[0];
  const direction = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of header.parentElement.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");

  const numeric = header.classList.contains("n");
  const keyed = [...body.rows].map((row) => {
    const cell = row.cells[header.cellIndex];
    const text = numeric ? (cell.dataset.v ?? "") : cell.textContent;
    return { row, empty: text === "", key: numeric ? Number(text.replace("inf", "Infinity")) : text };
  });
  const compare = numeric ? (a, b) => (a > b) - (a < b) : collator.compare;
  keyed.sort((a, b) => a.empty - b.empty || direction * compare(a.key, b.key));
  body.replaceChildren(); // moving thousands of rows within a live table is quadratic
  body.append(...keyed.map(({ row }) => row));
}

// A word matches from the start of a word, so that "float16" does not find "bfloat16".
function matcher(word) {
  const escaped = word.replace(/[.*+?^${}()|[\]\\]/g, "\\$&");
  return new RegExp(/^[a-z]/i.test(word) ? `(?<![a-z])${escaped}` : escaped, "i");
}

function filterBy(input) {
  const listing = input.closest(".listing");
  const words = input.value.split(/\s+/).filter(Boolean).map(matcher);
  const rows = [...listing.querySelector("tbody").rows];
  for (const row of rows) {
    const text = [...row.cells].map((cell) => cell.textContent).join(" ");
    row.hidden = !words.every((word) => word.test(text));
  }
  const shown = rows.filter((row) => !row.hidden).length;
  listing.querySelector("output").textContent = words.length ? `${shown} of ${rows.length}` : "";
}

document.addEventListener("click", (event) => {
  const header = event.target.closest("table.data th");
  if (header) sortBy(header);
});
document.addEventListener("input", (event) => filterBy(event.target));
