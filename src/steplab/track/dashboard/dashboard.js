// Filters for tables, tabs and ranges for charts, and the panel of a case at #case-N.
const FILTERED_FROM = 2, RANGES = [30, 90], SMALL_RUNS = 60;
const dialog = document.querySelector("dialog");

// A chart is drawn when it first has a width, and again when that changes.
const widths = new ResizeObserver((entries) => {
  for (const { target } of entries) if (target.clientWidth && target.clientWidth !== target.drawnAt) redraw(target);
});

function redraw(chart) {
  chart.drawnAt = chart.clientWidth;
  if (chart.drawnAt) showChart(chart, chart.classList.contains("small") ? SMALL_RUNS : chart.runs);
}

function choices(label, names, first, choose) {
  const buttons = names.map((name) => make("button", { type: "button" }, name));
  const press = (chosen) => {
    buttons.forEach((button, at) => button.setAttribute("aria-pressed", at === chosen));
    choose(chosen);
  };
  buttons.forEach((button, at) => button.addEventListener("click", () => press(at)));
  press(first);
  return make("div", { class: "choices", role: "group", "aria-label": label }, ...buttons);
}

function addChartControls(section) {
  const figures = [...section.querySelectorAll(".figures")], charts = [...section.querySelectorAll(".figures .chart")];
  const controls = make("div", { class: "controls" });
  if (figures.length > 1) {
    const show = (chosen) => figures.forEach((figure, at) => { figure.hidden = at !== chosen; });
    controls.append(choices("Charts", figures.map((figure) => figure.dataset.title), 0, show));
  }
  const length = Math.max(0, ...charts.map(runCount));
  const ranges = [...RANGES.filter((runs) => runs < length), length];
  if (ranges.length > 1) {
    const limit = (chosen) => charts.forEach((chart) => {
      chart.runs = ranges[chosen];
      if (chart.drawnAt) redraw(chart);
    });
    controls.append(choices("Range", ranges.map((runs) => `${runs} runs`), ranges.length - 1, limit));
  }
  if (controls.children.length) figures[0].before(controls);
}

// A row stays visible if it contains every typed word and has the chosen status.
function addFilter(table) {
  const rows = [...table.tBodies[0].rows], name = table.parentElement.getAttribute("aria-label");
  if (rows.length < FILTERED_FROM) return;
  const statuses = rows.map((row) => row.querySelector(".pill")?.textContent ?? "");
  const texts = new Map(rows.map((row) => [row, [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase()]));
  const search = make("input", { type: "search", class: "button", placeholder: "Filter", "aria-label": `Filter ${name}` });
  const kinds = [...new Set(statuses)].filter(Boolean).sort();
  const options = [make("option", { value: "" }, "all"), ...kinds.map((kind) => make("option", {}, kind))];
  const status = make("select", { class: "button", "aria-label": `Filter ${name} by status` }, ...options);
  const count = make("output", { class: "note" });
  status.hidden = kinds.length < 2;
  search.oninput = status.onchange = () => {
    const words = search.value.toLowerCase().split(/\s+/);
    rows.forEach((row, at) => {
      row.hidden = !words.every((word) => texts.get(row).includes(word)) || !["", statuses[at]].includes(status.value);
    });
    count.textContent = `${rows.filter((row) => !row.hidden).length} of ${rows.length}`;
  };
  table.parentElement.before(make("div", { class: "controls" }, search, status, count));
}

function addControls(root) {
  root.querySelectorAll("section").forEach(addChartControls);
  root.querySelectorAll("table.sortable").forEach(addFilter);
  root.querySelectorAll(".chart").forEach((chart) => widths.observe(chart));
}

// The URL names the open case, so that it can be shared, and so that Back closes the panel.
function showCase() {
  const view = document.getElementById(location.hash.replace(/^#case-(\d+)$/, "view-$1"));
  if (!view) return dialog.close();
  dialog.querySelectorAll(".chart").forEach((chart) => {
    widths.unobserve(chart);
    chart.view?.then((view) => view.finalize());
  });
  dialog.innerHTML = view.textContent; // escaped when the page was written
  dialog.querySelector("header button").onclick = () => dialog.close();
  addControls(dialog);
  if (!dialog.open) dialog.showModal();
  dialog.scrollTop = 0;
}

dialog.addEventListener("click", (event) => event.target === dialog && event.offsetX < 0 && dialog.close());
dialog.addEventListener("close", () => {
  if (!dialog.open && location.hash.startsWith("#case-")) history.replaceState(null, "", location.href.split("#")[0]);
});
addEventListener("hashchange", showCase);
addControls(document);
showCase();
