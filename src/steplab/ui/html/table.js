// A click on a heading of a table.sortable sorts it: by data-value where cells have one, else by text.
document.addEventListener("click", (event) => {
  const heading = event.target.closest("table.sortable th");
  if (!heading) return;
  const body = heading.closest("table").tBodies[0], column = heading.cellIndex;
  const was = heading.getAttribute("aria-sort");
  const rising = was ? was === "descending" : heading.classList.contains("text");
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", rising ? "ascending" : "descending");
  const rows = [...body.rows];
  rows.sort((a, b) => compareCells(a.cells[column], b.cells[column], rising ? 1 : -1));
  body.append(...rows);
});

function compareCells(a, b, direction) {
  const emptyLast = !a.textContent - !b.textContent;
  if (emptyLast) return emptyLast;
  if (a.dataset.value && b.dataset.value) return direction * (a.dataset.value - b.dataset.value);
  return direction * a.textContent.localeCompare(b.textContent, "en", { numeric: true });
}
