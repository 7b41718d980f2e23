// A click on a heading of a table.sortable sorts it: by data-value where cells have one, else by text.
for (const table of document.querySelectorAll("table.sortable")) {
  const headings = [...table.tHead.rows[0].cells];
  headings.forEach((heading, column) => heading.addEventListener("click", () => {
    const was = heading.getAttribute("aria-sort");
    const rising = was ? was === "descending" : heading.classList.contains("text");
    headings.forEach((other) => other.removeAttribute("aria-sort"));
    heading.setAttribute("aria-sort", rising ? "ascending" : "descending");
    const rows = [...table.tBodies[0].rows];
    rows.sort((a, b) => compareCells(a.cells[column], b.cells[column], rising ? 1 : -1));
    table.tBodies[0].append(...rows);
  }));
}

function compareCells(a, b, direction) {
  const emptyLast = !a.textContent - !b.textContent;
  if (emptyLast) return emptyLast;
  if (a.dataset.value && b.dataset.value) return direction * (a.dataset.value - b.dataset.value);
  return direction * a.textContent.localeCompare(b.textContent, "en", { numeric: true });
}
