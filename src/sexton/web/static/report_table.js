// Answers for a report's table from the rows in the file, as `table.py` and `search.py` do.

import { number, sum, withUnsubmitted } from "./dom.js";

const [ROWS, POINTS] = [100, 2000];
const NUMBER = /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i;
const INFINITE = /^[-+]?inf(inity)?$/i;
const COMPARISON = /^(.+?)(<=|>=|!=|=|<|>)(.*)$/s;
const TEXTS = ["name", "group", "state", "reason", "cause", "node"];
const AMOUNTS = "id exit_code attempts wall_time cpu_time timeout peak_memory asked_memory";
const OWN = [...TEXTS, ...AMOUNTS.split(" "), "used_cpus", "asked_cpus"];
const HEADS = { job: "id", time: "wall_time", memory: "peak_memory" };
const SECONDS = { ms: 0.001, s: 1, m: 60, h: 3600, d: 86400 };

const own = (values, name) => (Object.hasOwn(values, name) ? values[name] : undefined);
const namesIn = (rows, of) => [...new Set(rows.flatMap((job) => Object.keys(job[of])))];

function compared(text = "") {
  const word = text.trim();
  if (INFINITE.test(word)) return word[0] === "-" ? -Infinity : Infinity;
  const isLong = word.length > 15 && /^[-+]?\d+$/.test(word);
  return NUMBER.test(word) && !isLong ? Number(word) : word || null;
}

function sought(key, text) {
  if (TEXTS.includes(key)) return text || null;
  const [, bytes, prefix] = text.match(/^([\d.]+)([kmgt])i?b?$/i) ?? [];
  const [, time, unit] = text.match(/^([\d.]+)(ms|[smhd])$/) ?? [];
  if (bytes && /^\w+memory$/.test(key))
    return bytes * 1024 ** " kmgt".indexOf(prefix.toLowerCase());
  return time && /^\w*time\w*$/.test(key) ? time * SECONDS[unit] : compared(text);
}

function keyOf(word, keys) {
  const name = word.match(COMPARISON)?.[1];
  const folded = (each) => each.trim().replace(/\s+/g, " ").toLowerCase();
  const named = (fold) =>
    keys.find((key) => [key, key.replace(/^\w+:/, "")].map(fold).includes(fold(name)));
  return name && (named(String) ?? named(folded) ?? own(HEADS, folded(name)));
}

const wordsOf = (query) =>
  ((query.get("q") ?? "").match(/(?:[^\s"]|"[^"]*"?)+/g) ?? []).map((word) =>
    word.replaceAll('"', ""),
  );

function valueOf(job, key) {
  const [, kind, name] = key.match(/^(param|result):(.*)$/s) ?? [];
  return kind ? compared(own(job[`${kind}s`], name)) : (own(job, key) ?? null);
}

function testOf(word, keys) {
  const [, , sign, text] = word.match(COMPARISON) ?? [];
  const key = keyOf(word, keys);
  if (!key) {
    const said = (job) => [
      job.id,
      job.name,
      job.group,
      job.state,
      job.cause,
      job.node,
      job.error,
      ...Object.values(job.params),
      ...Object.values(job.results),
    ];
    return (job) => said(job).join("\n").toLowerCase().includes(word.toLowerCase());
  }
  const b = sought(key, text);
  return (job) => {
    const a = valueOf(job, key);
    if (sign === "=" || sign === "!=") return (a === b) === (sign === "=");
    if (a === null || b === null || typeof a !== typeof b) return false;
    return { "<": a < b, "<=": a <= b, ">": a > b, ">=": a >= b }[sign];
  };
}

function sorted(rows, sort) {
  const [key, way] = sort.startsWith("-") ? [sort.slice(1), -1] : [sort, 1];
  const rank = (value) => (value === null ? 2 : Number(typeof value === "string"));
  return rows
    .map((job) => [valueOf(job, key), job])
    .sort(([a], [b]) => rank(a) - rank(b) || way * ((a > b) - (a < b)))
    .map(([, job]) => job);
}

// As `client/job_table.py` writes it: no cell becomes a formula, and no two columns share a name.
function csv(rows, params, results, ours) {
  const taken = new Set(ours);
  const free = (prefix) => (wanted) => {
    let name = wanted;
    while (taken.has(name) || (name !== wanted && [...params, ...results].includes(name)))
      name = prefix + name;
    taken.add(name);
    return name;
  };
  const cell = (value) => {
    const text = String(value ?? "");
    const isFormula =
      /^(\s*[-=+@\uff0b\uff0d\uff1d\uff20]|[\t\r])/.test(text) &&
      !NUMBER.test(text) &&
      text !== "-inf";
    const escape = (letter) =>
      letter === "\r" ? "\\r" : `\\x${letter.charCodeAt(0).toString(16).padStart(2, "0")}`;
    const safe = (isFormula ? "'" : "") + text.replace(/[\0-\x08\x0b-\x1f\x7f-\x9f]/g, escape);
    return /[",\n]/.test(safe) ? `"${safe.replaceAll('"', '""')}"` : safe;
  };
  const line = (job) => [
    ...params.map((name) => own(job.params, name)),
    ...ours.map((name) => job[name]),
    ...results.map((name) => own(job.results, name)),
  ];
  const header = [...params.map(free("param_")), ...ours, ...results.map(free("result_"))];
  return [header, ...rows.map(line)].map((cells) => `${cells.map(cell).join(",")}\n`).join("");
}

function inScope(data, { group, ids }) {
  if (!ids) return data.rows.filter((job) => !group || job.group === group);
  const spans = ids.split(",").map((each) => each.split("-").map(Number));
  const isIn = ({ id }) => spans.some((ends) => ends[0] <= id && id <= ends.at(-1));
  return sorted([...data.rows, ...data.others].filter(isIn), "id");
}

export function reportTable(data, scope) {
  const all = inScope(data, scope);
  const [params, results] = [namesIn(all, "params"), namesIn(all, "results")];
  const keys = [
    ...params.map((name) => `param:${name}`),
    ...results.map((name) => `result:${name}`),
    ...OWN,
  ];
  const counts = {};
  for (const { state } of all) counts[state] = (counts[state] ?? 0) + 1;
  const whole = scope.ids
    ? counts
    : scope.group
      ? (own(data.groups, scope.group)?.jobs ?? counts)
      : data.counts;
  const isCut = scope.ids ? data.rows.length < sum(data.counts) : all.length < sum(whole);
  const note =
    isCut &&
    (scope.ids
      ? "The report may have had no room for some of these."
      : `The report had room for only ${number(all.length)} of the ${number(sum(whole))}; \`sexton list --csv\` has all.`);

  const lacksCauses = scope.group && counts.failed && !own(data.causes, scope.group);

  function found(query) {
    const tests = wordsOf(query).map((word) => testOf(word, keys));
    const fits = (job) =>
      ["state", "cause"].every((name) => !query.get(name) || job[name] === query.get(name));
    const rows = all.filter((job) => fits(job) && tests.every((test) => test(job)));
    return query.get("sort") ? sorted(rows, query.get("sort")) : rows;
  }

  return {
    group: (name) => own(data.groups, name) && { ...data.groups[name], time_left: null },
    causes: () => (!scope.ids && own(data.causes, scope.group ?? "")) || { causes: [], total: 0 },
    table(query) {
      const [rows, skipped] = [found(query), Number(query.get("from"))];
      return {
        rows: rows.slice(skipped, skipped + ROWS),
        matches: rows.length,
        counts,
        whole: scope.ids ? whole : withUnsubmitted(whole, Object.values(data.groups)),
        params,
        results,
        note: [note, lacksCauses && "The report has the causes of failures only for newer groups."]
          .filter(Boolean)
          .join(" "),
        sought_as_text: wordsOf(query).filter(
          (word) => COMPARISON.test(word) && !keyOf(word, keys),
        ),
      };
    },
    points(query) {
      const [amount, ...others] = query.getAll("of");
      const written = (job, key) =>
        key.startsWith("param:") ? (own(job.params, key.slice(6)) ?? null) : valueOf(job, key);
      const rows = found(query).map((job) => [
        job.id,
        valueOf(job, amount),
        ...others.map((key) => written(job, key)),
      ]);
      const points = rows.filter(([, first]) => Number.isFinite(first));
      const isDrawn = ([id]) =>
        (Math.imul(id, 2654435761) >>> 0) / 2 ** 32 < POINTS / points.length;
      const top = points.reduce((most, [, first]) => Math.max(most, first), -Infinity);
      return { points: points.filter(isDrawn), total: points.length, top };
    },
    linkCsv(link, query) {
      link.download = `${scope.group ?? "jobs"}${isCut ? "-sample" : ""}.csv`;
      link.onclick = () => {
        const text = csv(found(query), params, results, data.own);
        link.href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
      };
    },
  };
}
