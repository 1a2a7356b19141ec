// Pictures of the jobs in a table: a result against a param, and what was used of what was asked.

import { change, here } from "./address.js";
import { $, choices, el, fill, number, plural, size } from "./dom.js";
import { refresh } from "./polls.js";
import "./vendor/chart.js";

const TONES = ["blue", "amber", "green", "purple", "red", "quiet"];
const SHAPES = ["circle", "rect", "triangle", "rectRot", "crossRot"];
const MOST_SERIES = 12;
const MEASURES = [
  ["wall_time", "time (s)"],
  ["peak_memory", "memory (MiB)"],
  ["cpu_time", "CPU time (s)"],
];
const MIB = 2 ** 20;

const tone = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const inOrder = (a, b) => String(a).localeCompare(String(b), "en", { numeric: true });
const byValue = (a, b) => (typeof a === "number" && typeof b === "number" ? a - b : inOrder(a, b));
const scaled = (key, amount) =>
  key.endsWith("memory") && !key.includes(":") ? amount / MIB : amount;

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", refresh);

// `whole` gives the table's page once all of it has been read.
export function pictures(source, search, whole) {
  Object.values(Chart.instances).forEach((chart) => chart.destroy()); // those of the view before
  const section = $("#pictures");
  const select = (id, label) => el("label", { class: "quiet" }, `${label} `, el("select", { id }));
  const figure = (id) =>
    el(
      "figure",
      { id },
      el("div", {}, el("canvas", { role: "img", "aria-labelledby": `${id}-caption` })),
      el("figcaption", { id: `${id}-caption`, class: "quiet" }),
    );
  section.append(
    el(
      "div",
      { class: "controls" },
      el("h2", {}, "Pictures"),
      select("y", "Show"),
      select("x", "against"),
      select("by", "coloured by"),
    ),
    el("div", { class: "pictures" }, figure("results"), figure("memory"), figure("cpus")),
  );
  section.addEventListener("change", ({ target }) => {
    change({ [target.id]: target.value });
    refresh();
  });

  return async () => {
    const page = whole();
    if (!page) return;
    const points = (...keys) => {
      const query = search();
      keys.filter(Boolean).forEach((key) => query.append("of", key));
      return source.points(query);
    };
    const [y, x, by] = choose(page);
    const results = await points(y[0], x[0], by[0]);
    const memory = await points("peak_memory", "asked_memory");
    const cpus = await points("used_cpus", "asked_cpus");
    section.hidden = !cpus.total;
    drawResults(results, y, x, by);
    drawUse("memory", memory, "memory (MiB)", (bytes) => bytes / MIB, size);
    drawUse("cpus", cpus, "CPUs, on average", Number, (count) =>
      plural(+count.toPrecision(2), "CPU"),
    );
  };
}

// Fills the menus, and returns the key and the label of what each has chosen.
function choose(page) {
  const named = (kind, names) => names.map((name) => [`${kind}:${name}`, name]);
  const [params, results] = [named("param", page.params), named("result", page.results)];
  const isNumber = ([, name]) =>
    page.rows.some((job) => /^[-+.\d]+(e[-+]?\d+)?$/i.test(job.results[name] ?? ""));
  const menus = {
    y: [...results, ...MEASURES],
    x: [...params, ["id", "job"], ...results],
    by: [["", "nothing"], ...params, ["node", "node"], ["state", "state"]],
  };
  const usual = { y: results.find(isNumber) ?? MEASURES[0], x: menus.x[0], by: menus.by[0] };
  return Object.entries(menus).map(([id, list]) => {
    const wanted =
      here().query.get(id) ?? (id === "y" && $("#y").value.startsWith("result:") && $("#y").value);
    const chosen = list.find(([key]) => key === wanted) ?? usual[id];
    choices($(`#${id}`), list, chosen[0]);
    return chosen;
  });
}

// Values that span two powers of ten, as learning rates do, get a logarithmic axis.
function axis(label, values) {
  if (values.some((each) => typeof each !== "number")) {
    const labels = [...new Set(values)].sort(byValue).map(String);
    return { type: "category", labels, offset: true, title: label };
  }
  const [least, most] = [Math.min(...values), Math.max(...values)];
  if (least > 0 && most / least >= 100 && label !== "job") {
    return {
      type: "logarithmic",
      title: `${label} (log scale)`,
      suggestedMin: least / 1.2,
      suggestedMax: most * 1.2,
    };
  }
  return { type: "linear", title: label, grace: "3%", isWhole: values.every(Number.isInteger) };
}

const sampled = ({ points, total }) =>
  points.length < total ? ` Only ${number(points.length)} of ${number(total)} jobs are drawn.` : "";

// Params come as text. Such as 3.9 and 3.10 are versions, and stay so.
function withNumbers(rows) {
  const texts = rows.map(([, , x]) => String(x));
  const decimals = new Set(texts.map((text) => text.split(".")[1]?.length));
  const areVersions = decimals.size > 1 && texts.some((text) => /^[1-9]\d*\.[1-9]0$/.test(text));
  if (areVersions || !texts.every((text) => Number.isFinite(Number(text)))) return rows;
  return rows.map(([id, y, x, ...rest]) => [id, y, Number(x), ...rest]);
}

function drawResults(answer, [yKey, yLabel], [, xLabel], [byKey, byLabel]) {
  const rows = withNumbers(answer.points.filter(([, , x]) => x !== null && x !== ""));
  const [x, y] = [
    axis(
      xLabel,
      rows.map((row) => row[2]),
    ),
    axis(
      yLabel,
      rows.map((row) => scaled(yKey, row[1])),
    ),
  ];
  const kinds = [...new Set(rows.map((row) => row[3]))].sort(byValue);
  const isColoured = byKey && kinds.length <= MOST_SERIES;
  const series = (isColoured ? kinds : [null]).map((kind, at) => ({
    label: `${byLabel}=${kind ?? ""}`,
    ...look(TONES[at % TONES.length], SHAPES[at % SHAPES.length]),
    data: rows
      .filter((row) => !isColoured || row[3] === kind)
      .map(([id, amount, place]) => ({
        id,
        x: x.labels ? String(place) : place,
        y: scaled(yKey, amount),
      })),
  }));
  const caption = rows.length
    ? `${yLabel} against ${xLabel}, for ${number(rows.length)} of the table's jobs. A point opens its job.`
    : `No job in the table has a number for ${yLabel} and a value for ${xLabel}.`;
  const tooMany = byKey && !isColoured ? ` ${byLabel} has too many values for colours.` : "";
  draw("results", series, x, y, isColoured, caption + sampled(answer) + tooMany);
}

function drawUse(id, answer, label, scale, show) {
  const asking = answer.points.filter(([, , asked]) => asked);
  const data = (rows, at) => rows.map((row) => ({ id: row[0], x: row[0], y: scale(row[at]) }));
  const series = [
    { label: "used", ...look("blue", "circle"), data: data(answer.points, 1) },
    {
      label: "asked for",
      ...look("amber", "line"),
      pointBorderWidth: 3,
      pointRadius: 7,
      data: data(asking, 2),
    },
  ];
  const asked = asking.map((row) => row[2]);
  const range = [...new Set([Math.min(...asked), Math.max(...asked)].map(show))].join(" to ");
  const caption = answer.total
    ? `The most that a job used is ${show(answer.top)}. They asked for ${asked.length ? range : "no amount"}.`
    : "";
  const x = axis(
    "job",
    answer.points.map(([job]) => job),
  );
  draw(
    id,
    series,
    x,
    { type: "linear", title: label, beginAtZero: true, grace: "5%" },
    true,
    caption + sampled(answer),
  );
}

const look = (name, pointStyle) => ({
  backgroundColor: `${tone(name)}bb`,
  borderColor: tone(name),
  pointStyle,
  pointRadius: 4,
});

const drawn = new WeakMap();

function draw(id, datasets, x, y, hasLegend, caption) {
  const canvas = $(`#${id} canvas`);
  const basis = JSON.stringify([datasets, x, y, hasLegend]);
  fill($(`#${id} figcaption`), caption);
  if (drawn.get(canvas) === basis || $("#pictures").hidden) return;
  drawn.set(canvas, basis);
  const color = tone("quiet");
  const scale = ({ title, isWhole, ...rest }) => ({
    ...rest,
    title: { display: true, text: title, color },
    grid: { color: tone("line") },
    ticks: {
      color,
      maxTicksLimit: 9,
      ...(isWhole && { precision: 0 }),
      ...(rest.type === "logarithmic" && { callback: (tick) => String(+tick.toPrecision(3)) }),
    },
  });
  Chart.getChart(canvas)?.destroy();
  new Chart(canvas, {
    type: "scatter",
    data: { datasets },
    options: {
      animation: false,
      maintainAspectRatio: false,
      scales: { x: scale(x), y: scale(y) },
      plugins: {
        legend: {
          display: Boolean(hasLegend),
          labels: { color, usePointStyle: true, boxHeight: 7 },
        },
        tooltip: {
          callbacks: {
            title: () => "",
            label: ({ raw }) => `job ${raw.id}: ${raw.x}, ${+raw.y.toPrecision(6)}`,
          },
        },
      },
      onClick: (_, [hit]) => {
        if (hit) location.hash = `job/${datasets[hit.datasetIndex].data[hit.index].id}`;
      },
    },
  });
}
