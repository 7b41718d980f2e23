// Draws a .chart as SVG, from the data of dashboard/page.py. Users' text only ever goes in as text.
const chartData = JSON.parse(document.getElementById("chart-data").textContent);
const GAP = 0xffff, DAY_S = 86400, MOST_DOTS = 40;
const NUMBER = new Intl.NumberFormat("en", { maximumSignificantDigits: 9 });

function make(tag, attributes = {}, ...children) {
  const drawn = ["svg", "g", "path", "text"].includes(tag);
  const node = drawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function unpack(series) {
  if (Array.isArray(series)) return series.map((value) => value ?? NaN);
  const bytes = atob(series.codes);
  return Array.from({ length: bytes.length / 2 }, (_, at) => {
    const code = bytes.charCodeAt(2 * at) + 256 * bytes.charCodeAt(2 * at + 1);
    return code === GAP ? NaN : series.least * Math.exp(code * series.step);
  });
}

function pointsOf(line) {
  const y = unpack(line.y), [low, high] = line.band?.map(unpack) ?? [[], []];
  return chartData.axes[line.x].map((x, at) => ({
    x, y: y[at], low: low[at], high: high[at], label: line.labels?.[at],
    mark: line.marks?.[at], failed: line.failed?.some(([first, last]) => first <= at && at <= last),
  }));
}

function written(value, unit, digits = 4) {
  const number = NUMBER.format((unit === "%" ? 100 * value : value).toPrecision(digits));
  return ["%", "×", ""].includes(unit) ? number + unit : `${number} ${unit}`;
}

function dated(seconds) {
  const [, day, month, year, time] = new Date(1000 * seconds).toUTCString().split(" ");
  return { day: `${+day} ${month}`, month: `${month} ${year}`, year, time: time.slice(0, 5) };
}

function extent(values) {
  return values.filter(Number.isFinite).reduce(([a, b], v) => [Math.min(a, v), Math.max(b, v)], [Infinity, -Infinity]);
}

function evenTicks(low, high, count) {
  const rough = (high - low) / count, power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((each) => each * power >= rough * 0.8);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, at) => (first + at) * step);
}

function logTicks(low, high, count) {
  if (high < 6 * low) return evenTicks(low, high, count);
  const ticks = [];
  for (let power = Math.floor(Math.log10(low)); power <= Math.log10(high); power++) {
    ticks.push(...(high < 100 * low ? [1, 2, 5] : [1]).map((each) => each * 10 ** power));
  }
  return ticks.filter((tick) => low <= tick && tick <= high);
}

function thinned(values, count) {
  return values.filter((_, at) => (values.length - 1 - at) % Math.ceil(values.length / count) === 0);
}

// The axis is never narrower than a few percent of the level, so that noise does not look like news.
function valueRange(values, chart) {
  let [low, high] = extent(values);
  if (low > high) return [0, 1];
  if (chart.kind !== "time") return [low / 1.15, high * 1.15];
  const margin = Math.max(0.08 * (high - low), 0.03 * high - (high - low) / 2) || 0.5;
  return [Math.max(0, low - margin), chart.unit === "%" ? Math.min(1, high + margin) : high + margin];
}

function scale([low, high], from, to, logarithmic) {
  const f = logarithmic ? Math.log : (value) => value;
  return (value) => +(high > low ? from + ((to - from) * (f(value) - f(low))) / (f(high) - f(low)) : (from + to) / 2).toFixed(1);
}

function acrossTicks(chart, xs, range, count) {
  if (chart.kind === "scatter") return thinned(logTicks(...range, count), count).map((x) => [x, written(x, chart.unit)]);
  if (chart.kind === "scaling") return thinned(xs, 2 * count).map((x) => [x, written(x, "", 9)]);
  const [first, last] = range, days = (last - first) / DAY_S;
  const part = days && days < 2 ? "time" : days > 200 ? "month" : "day";
  const places = days ? Array.from({ length: count }, (_, at) => first + ((last - first) * at) / (count - 1)) : [first];
  // An inner tick stands at its day's start, or a short history's would be hours off.
  const snapped = places.map((x, at) => part === "day" && at && at < count - 1 ? Math.max(first, Math.floor(x / DAY_S) * DAY_S) : x);
  return snapped.map((x) => [x, dated(x)[part]]).filter(([, text], at, all) => !at || text !== all[at - 1][1]);
}

// The stretches of a line between its gaps.
function stretches(points, key) {
  const found = [[]];
  for (const point of points) Number.isFinite(point[key]) ? found.at(-1).push(point) : found.push([]);
  return found.filter((stretch) => stretch.length);
}

function drawLine(line, chart, X, Y, top, bottom) {
  const group = make("g", { style: `color:${line.colour}` });
  const add = (name, pieces) => pieces.length && group.append(make("path", { class: name, d: pieces.join("") }));
  const along = (points, key) => points.map((point) => `${X(point.x)} ${Y(point[key])}`).join("L");
  const parts = stretches(line.points, "y"), seen = parts.flat();
  if (line.guide) {
    add("trace guide", parts.map((part) => `M${along(part, "y")}`));
    return group;
  }
  add("band", stretches(line.points, "low").map((part) => `M${along(part, "low")}L${along(part.toReversed(), "high")}Z`));
  if (chart.kind !== "scatter") add("trace", parts.map((part) => `M${along(part, "y")}`));
  const few = chart.kind !== "time" || seen.length <= MOST_DOTS / chart.lines.length;
  const dots = few ? seen : parts.filter((part) => part.length === 1).flat();
  add("trace dots", dots.map((point) => `M${along([point], "y")}h0`));
  add("failed", line.points.filter((point) => point.failed).map((point) => `M${X(point.x)} ${bottom}h0`));
  for (const point of seen.filter((each) => each.mark)) {
    if (chart.lines.length === 1) add("mark-rule", [`M${X(point.x)} ${top}V${bottom}`]);
    add("mark", [`M${along([point], "y")}m0-5l5 5-5 5-5-5Z`]);
  }
  return group;
}

function swatch(line) {
  return make("i", { style: `color:${line.colour}` });
}

function tipOf(chart, lines, nearest) {
  const value = (point) => !Number.isFinite(point.y) ? "failed" : written(point.y, chart.unit) + (point.mark ? ` ◇ ${point.mark}` : "");
  if (chart.kind === "scatter") {
    return [make("b", {}, nearest.label), make("div", {}, `predicted ${value(nearest)}, measured ${written(nearest.x, chart.unit)}`)];
  }
  const { day, year, time } = dated(nearest.x);
  const title = chart.kind === "time" ? `${day} ${year}, ${time} UTC` : `${chart.xTitle} ${nearest.x}`;
  const rows = lines.flatMap((line) => line.points.filter((point) => point.x === nearest.x && (point.failed || Number.isFinite(point.y)))
    .map((point) => make("div", {}, swatch(line), line.name ? `${line.name}: ` : "", value(point))));
  return [make("b", {}, title), ...rows];
}

function followPointer(root, svg, chart, lines, X, Y, top, bottom) {
  const tip = make("div", { class: "tip", hidden: "" }), cursor = make("path", { class: "guide" });
  const points = lines.flatMap((line) => line.guide ? [] : line.points).filter((point) => point.failed || Number.isFinite(point.y));
  svg.append(cursor);
  root.append(tip);
  svg.onpointermove = svg.onpointerdown = (event) => {
    if (!points.length) return;
    const box = svg.getBoundingClientRect(), x = event.clientX - box.left, y = event.clientY - box.top;
    const distance = (point) => Math.hypot(X(point.x) - x, chart.kind === "scatter" ? Y(point.y) - y : 0);
    const nearest = points.reduce((best, point) => distance(point) < distance(best) ? point : best);
    cursor.setAttribute("d", `M${X(nearest.x)} ${top}V${bottom}`);
    tip.replaceChildren(...tipOf(chart, lines, nearest));
    tip.style.cssText = x > box.width / 2 ? `right:${box.width - X(nearest.x) + 10}px` : `left:${X(nearest.x) + 10}px`;
    tip.hidden = false;
  };
  svg.onpointerleave = (event) => {
    if (event.pointerType === "touch") return;
    tip.hidden = true;
    cursor.removeAttribute("d");
  };
}

// `runs` limits a history to its latest points.
function drawChart(root, runs) {
  const chart = chartData.charts[root.dataset.chart], small = root.classList.contains("small"), timed = chart.kind === "time";
  const lines = chart.lines.map((line, at) => ({
    ...line, points: pointsOf(line).slice(timed && runs ? -runs : 0), colour: line.guide ? "var(--faint)" : `var(--c${at % 8})`,
  }));
  const points = lines.flatMap((line) => line.points), xs = [...new Set(points.map((point) => point.x))].sort((a, b) => a - b);
  const width = root.clientWidth, height = small ? 96 : timed ? 190 : 260, top = 10, bottom = height - (chart.xTitle ? 36 : 20);
  const up = valueRange(points.map((point) => point.y), chart), across = timed ? extent(xs) : valueRange(xs, chart);
  const bands = extent([...up, ...points.flatMap((point) => [point.low, point.high])]);
  const ticks = (timed ? evenTicks : logTicks)(...bands, small ? 2.5 : 4).map((y) => [y, written(y, chart.unit, 6)]);
  const left = 10 + 6.3 * Math.max(...ticks.map(([, text]) => text.length), 3);
  const X = scale(across, left + 6, width - 8, !timed), Y = scale(bands, bottom, top, !timed);
  const svg = make("svg", { width, height });
  for (const [y, text] of ticks) {
    svg.append(make("path", { class: "rule", d: `M${left} ${Y(y)}H${width}` }), make("text", { x: left - 6, y: Y(y) + 4, "text-anchor": "end" }, text));
  }
  for (const [x, text] of acrossTicks(chart, xs, across, Math.max(2, Math.floor(width / 110)))) {
    svg.append(make("text", { x: Math.min(X(x), width - 3 * text.length), y: bottom + 16, "text-anchor": "middle" }, text));
  }
  if (chart.xTitle) svg.append(make("text", { x: (left + width) / 2, y: height - 4, "text-anchor": "middle" }, chart.xTitle));
  svg.append(...lines.map((line) => drawLine(line, chart, X, Y, top, bottom)));
  const named = lines.filter((line) => line.name && line.points.some((point) => Number.isFinite(point.y))).map((line) => make("span", {}, swatch(line), line.name));
  root.replaceChildren(svg, make("div", { class: "legend" }, ...named));
  followPointer(root, svg, chart, lines, X, Y, top, bottom);
}
