// The three tools of the explorer page. oodlib/book/explorer.py writes their data.
// Each tool has one `draw`, which makes all that it shows from the present state of its form.
(() => {
  const [BLUE, ORANGE, GREEN, PINK] = ["#0072B2", "#D55E00", "#009E73", "#CC79A7"];
  const points = (share) => (share == null ? "" : (100 * share).toFixed(1));
  const distinct = (rows, key) => [...new Set(rows.map((row) => row[key]))];
  const clamp = (value, low, high) => Math.min(high, Math.max(low, value));
  const ascending = (a, b) => a - b;
  const quantile = (sorted, share) => sorted[Math.floor(share * sorted.length)];
  const BINS = 40;
  // A place in a plot, from 0 to 1 each way, in the picture's own units.
  const px = (share) => 48 + 258 * share;
  const py = (share) => 178 - 152 * share;

  function fill(node, attributes, children) {
    for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
    node.append(...children);
    return node;
  }
  const html = (tag, attributes = {}, ...children) =>
    fill(document.createElement(tag), attributes, children);
  const svg = (tag, attributes = {}, ...children) =>
    fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
  const text = (x, y, words, anchor = "middle") => svg("text", { x, y, "text-anchor": anchor }, words);

  /** Run a data script. It delivers before its load event, so only a broken one is refused there. */
  function load(name) {
    const script = html("script", { src: `data/explorer/${name}.js` });
    return new Promise((deliver, refuse) => {
      document.head.append(Object.assign(script, { deliver, onload: refuse, onerror: refuse }));
    });
  }

  /** Give a menu these choices, and keep its choice if that is among them. */
  function offer(menu, choices, otherwise) {
    // A menu that is open would be disturbed by new options, even equal ones.
    if (String(choices) === String([...menu.options].map((option) => option.value))) return;
    const wanted = [menu.value, otherwise, choices[0]].find((one) => choices.includes(one));
    menu.replaceChildren(...choices.map((choice) => new Option(choice, choice)));
    menu.value = wanted;
  }

  /** Add a form. A control is [name, label] for a menu, with an input's attributes otherwise. */
  function controls(box, ...specs) {
    const labels = specs.map(([name, label, input]) =>
      html("label", {}, label, html(input ? "input" : "select", { name, ...input })),
    );
    // After Back, autocomplete would put old choices in the menus, with no event to tell of it.
    const form = html("form", { class: "oodlib-filters", autocomplete: "off" }, ...labels);
    box.append(form);
    form.addEventListener("submit", (event) => event.preventDefault());
    return form;
  }

  function table(heads, rows) {
    const line = (tag, cells) => html("tr", {}, ...cells.map((cell) => html(tag, {}, cell)));
    const body = html("tbody", {}, ...rows.map((cells) => line("td", cells)));
    const whole = html("table", {}, html("thead", {}, line("th", heads)), body);
    return html("div", { class: "rows", tabindex: 0 }, whole);
  }

  /** Call back with a place in a picture's own units. A mouse drags. A finger taps, or scrolls. */
  function onPoint(picture, move) {
    const follow = (event) => {
      const screen = new DOMPoint(event.clientX, event.clientY);
      move(screen.matrixTransform(picture.getScreenCTM().inverse()));
    };
    picture.addEventListener("click", follow);
    picture.addEventListener("pointerdown", (event) => picture.setPointerCapture(event.pointerId));
    picture.addEventListener("pointermove", (event) => {
      if (event.buttons && event.pointerType === "mouse") follow(event);
    });
  }

  /** Return the ROC curve, with one corner for each distinct score, and the area under it. */
  function roc(scores, known) {
    const order = [...scores.keys()].sort((a, b) => scores[b] - scores[a]);
    const curve = [[0, 0]];
    let [alarms, catches, area] = [0, 0, 0];
    for (const [place, image] of order.entries()) {
      image < known ? alarms++ : catches++;
      if (scores[order[place + 1]] === scores[image]) continue;
      const [corner, last] = [[alarms / known, catches / (scores.length - known)], curve.at(-1)];
      area += ((corner[0] - last[0]) * (corner[1] + last[1])) / 2;
      curve.push(corner);
    }
    return { curve, area };
  }

  /** Bin ID and OOD scores along an axis that `warp` bends. The end bins hold the outer 1%. */
  function binned(sides, sorted, warp) {
    const [low, high] = [0.005, 0.995].map((share) => warp(quantile(sorted, share)));
    const along = (score) => clamp((warp(score) - low) / (high - low || 1), 0, 1);
    const bins = sides.map((side) => {
      const shares = Array(BINS).fill(0);
      for (const score of side) shares[Math.min(BINS - 1, (BINS * along(score)) | 0)] += 1 / side.length;
      return shares;
    });
    return { along, bins, tallest: Math.max(...bins.flat()) };
  }

  /** Read one detector's scores. If they heap up in a spike, as MSP's do, the axis is logarithmic. */
  function detector(name, scores, known) {
    const sides = [scores.slice(0, known), scores.slice(known)];
    const sorted = scores.toSorted(ascending);
    const unit = quantile(scores.filter(Boolean).map(Math.abs).sort(ascending), 0.005) ?? 1;
    const even = { title: "Score", ...binned(sides, sorted, (score) => score) };
    // asinh is a logarithm that takes zero and negative scores too.
    const log = { title: "Score, log scale", ...binned(sides, sorted, (score) => Math.asinh(score / unit)) };
    const axis = even.tallest > 0.25 && log.tallest < even.tallest / 2 ? log : even;
    const descending = sides[0].toSorted(ascending).reverse();
    return { name, scores, sorted, descending, ...axis, ...roc(scores, known) };
  }

  /** Return up to four round scores, spread along a detector's axis, each with its place. */
  function scoreTicks({ sorted, along }) {
    const ticks = [];
    for (const aim of [0.1, 0.36, 0.62, 0.88]) {
      const score = sorted.find((one) => along(one) >= aim) ?? sorted[0];
      const rounded = [1, 2, 3, 4, 5, 6].map((digits) => Number(score.toPrecision(digits)));
      const value = rounded.find((one) => Math.abs(along(one) - along(score)) < 0.04) ?? score;
      const label = value && Math.abs(Math.log10(Math.abs(value))) > 4 ? value.toExponential() : value;
      if (along(value) - (ticks.at(-1)?.[0] ?? -1) > 0.17) ticks.push([along(value), label]);
    }
    return ticks;
  }

  /** Draw a plot's axes. A tick is its place, from 0 to 1, and its label. */
  function axes(xTitle, xTicks, yTitle, yTicks) {
    const line = (d) => svg("path", { d, class: "axis" });
    return [
      line(`M${px(0)} ${py(1)}V${py(0)}H${px(1)}`),
      ...xTicks.flatMap(([at, label]) => [line(`M${px(at)} ${py(0)}v4`), text(px(at), py(0) + 17, label)]),
      ...yTicks.flatMap(([at, label]) => [
        line(`M${px(0)} ${py(at)}h-4`),
        text(px(0) - 7, py(at) + 4, label, "end"),
      ]),
      text(px(0.5), py(0) + 36, xTitle),
      fill(text(0, 0, yTitle), { transform: `translate(12 ${py(0.5)}) rotate(-90)` }, []),
    ];
  }

  function histogram(one, threshold) {
    const top = 2 * Math.ceil(50 * one.tallest); // in percent, and even, for a tick halfway
    const bars = one.bins.map((shares, side) => {
      const steps = shares.map((share, n) => `V${py((100 * share) / top)}H${px((n + 1) / BINS)}`);
      const d = `M${px(0)} ${py(0)}${steps.join("")}V${py(0)}Z`;
      return svg("path", { d, fill: [BLUE, ORANGE][side], opacity: 0.6 });
    });
    const heights = [0, 0.5, 1].map((at) => [at, at * top]);
    return [
      ...bars,
      ...axes(`${one.title}. Right is flagged`, scoreTicks(one), "Images (%)", heights),
      svg("path", { d: `M${px(one.along(threshold))} ${py(1)}V${py(0)}`, class: "rule" }),
      text(px(0), 15, one.name, "start"),
      fill(text(260, 15, "■ ID", "end"), { style: `fill: ${BLUE}` }, []),
      fill(text(318, 15, "■ OOD", "end"), { style: `fill: ${ORANGE}` }, []),
    ];
  }

  function curves(both, marks) {
    const place = ([alarms, catches]) => [px(alarms), py(catches)];
    const ticks = [0, 0.25, 0.5, 0.75, 1].map((at) => [at, 100 * at]);
    return [
      ...axes("False alarms (%)", ticks, "Caught (%)", ticks),
      svg("path", { d: `M${place([0, 0])}L${place([1, 1])}`, class: "rule", opacity: 0.3 }),
      ...both.flatMap(({ name, curve }, n) => {
        const [colour, [cx, cy]] = [[GREEN, PINK][n], place(marks[n])];
        const d = `M${curve.map(place).join("L")}`;
        return [
          svg("path", { d, fill: "none", stroke: colour, "stroke-width": 2 }),
          svg("circle", { cx, cy, r: 5, fill: colour }),
          fill(text(px(1), py(0) - 28 + 18 * n, `● ${name}`, "end"), { style: `fill: ${colour}` }, []),
        ];
      }),
    ];
  }

  /** Show a set's three photographs on each side of a threshold, in the order of their scores. */
  function neighbours(title, images, { scores }, threshold, { photos, classes }, album) {
    const sorted = images.filter((i) => photos[i] >= 0).sort((a, b) => scores[a] - scores[b]);
    if (!sorted.length) return [];
    const half = (verdict, some) => {
      const tiles = some.map((i) => {
        const image = { src: album.images[photos[i]], alt: `${title}, ${verdict}: ${classes[i]}` };
        return html("span", {}, html("img", { ...image, "data-score": scores[i] }), classes[i]);
      });
      return html("div", { class: verdict }, html("p", {}, `${title}, ${verdict}`), ...tiles);
    };
    const passed = sorted.filter((i) => scores[i] <= threshold);
    const flagged = sorted.slice(passed.length);
    return [half("passed", passed.slice(-3)), half("flagged", flagged.slice(0, 3))];
  }

  function scoresTool(box, { pairs }) {
    if (!pairs.length) return box.append("The run that this book shows has no scores.");
    const form = controls(
      box,
      ["network", "Network"],
      ["pair", "ID set vs OOD set"],
      ["first", "Detector"],
      ["second", "Other detector"],
      ["rate", "False alarms", { type: "range", min: 0, max: 100, step: 0.5, value: 5 }],
    );
    const pictures = ["Histogram of the first detector", "Histogram of the other", "ROC curves"].map(
      (label) => svg("svg", { viewBox: "0 0 320 220", role: "img", "aria-label": label }),
    );
    const [totals, classes] = [html("div", { "aria-live": "polite" }), html("div", { class: "panes" })];
    const source = html("p", { class: "oodlib-data" });
    const strips = [0, 1].map(() => html("div", { class: "neighbours" }));
    const credits = html("p", { class: "oodlib-data" });
    const columns = strips.map((strip, n) => html("div", {}, pictures[n], strip));
    const figures = html("div", {}, html("div", { class: "panes" }, ...columns), credits);
    figures.append(html("div", { class: "panes" }, pictures[2]), classes, source);
    box.append(totals, figures);
    const chosen = () =>
      pairs.find((one) => one.network === form.network.value && one.pair === form.pair.value);
    const detectors = ({ data }) =>
      [form.first, form.second].map(
        ({ value }) => (data.read[value] ??= detector(value, data.scores[value], data.known)),
      );

    /** Load a pair's scores into its own entry, so that they can never pass for another's. */
    async function fetchScores(pair) {
      pair.notice = ["Loading the scores…"];
      try {
        const scripts = [pairs.indexOf(pair), ...pair.albums.map((n) => `photos${n}`)];
        const [scores, ...albums] = await Promise.all(scripts.map(load));
        pair.data = { ...scores, albums, read: {} };
      } catch {
        const again = html("button", {}, "Try again");
        again.addEventListener("click", () => {
          delete pair.notice;
          draw();
        });
        pair.notice = ["The scores of this pair could not be loaded. ", again];
      }
      draw();
    }

    function draw() {
      const own = pairs.filter((one) => one.network === form.network.value);
      offer(form.pair, distinct(own, "pair").sort(), "CIFAR-10 vs CIFAR-100");
      const pair = chosen();
      offer(form.first, pair.detectors, "MSP");
      offer(form.second, pair.detectors, "Mahalanobis");
      if (!pair.notice) fetchScores(pair);
      figures.hidden = !pair.data;
      if (pair.data) show(pair);
      else totals.replaceChildren(...pair.notice);
    }

    function show(pair) {
      const [{ data, study }, both] = [pair, detectors(pair)];
      const { known } = data;
      const place = Math.floor((form.rate.value * known) / 100);
      const thresholds = both.map((one) => one.descending[place] ?? -Infinity);
      const flagged = (images) =>
        both.map((one, n) => images.filter((i) => one.scores[i] > thresholds[n]).length / images.length);
      const images = [...data.classes.keys()];
      const sides = [images.slice(0, known), images.slice(known)];
      const [alarms, catches] = sides.map(flagged);
      const rows = both.map((one, n) => [one.name, ...[one.area, alarms[n], catches[n]].map(points)]);
      totals.replaceChildren(table(["Detector", "AUROC", "False alarms (%)", "Caught (%)"], rows));
      both.forEach((one, n) => pictures[n].replaceChildren(...histogram(one, thresholds[n])));
      both.forEach((one, n) => {
        const row = (title, side) =>
          neighbours(title, sides[side], one, thresholds[n], data, data.albums[side]);
        strips[n].replaceChildren(...["ID", "OOD"].flatMap(row));
      });
      credits.textContent = data.albums.map((album) => album.note).join(" ");
      pictures[2].replaceChildren(...curves(both, [0, 1].map((n) => [alarms[n], catches[n]])));
      const byClass = sides.map((side, n) => {
        const groups = [...Map.groupBy(side, (image) => data.classes[image])];
        const shares = groups.map(([name, own]) => [`${name} (${own.length})`, ...flagged(own)]);
        shares.sort((a, b) => (n ? a[1] - b[1] : b[1] - a[1]));
        const head = ["False alarms (%), by ID class", "Caught (%), by OOD class"][n];
        const cells = shares.map(([name, ...values]) => [name, ...values.map(points)]);
        return table([head, ...both.map((one) => one.name)], cells);
      });
      classes.replaceChildren(...byClass);
      const file = { href: `data/${study}/metrics.csv`, download: `${study}-metrics.csv` };
      source.replaceChildren("Data: ", html("a", file, "metrics.csv"), ` of ${study}`);
    }

    for (const n of [0, 1]) {
      onPoint(pictures[n], ({ x }) => {
        const { descending, along } = detectors(chosen())[n];
        const above = descending.filter((score) => px(along(score)) > x);
        form.rate.value = (100 * above.length) / descending.length;
        draw();
      });
    }
    offer(form.network, distinct(pairs, "network"), "DenseNet, CIFAR-10");
    form.addEventListener("input", draw);
    draw();
  }

  function leaderboardTool(box, { standings }) {
    const form = controls(
      box,
      ["network", "Network"],
      ["kind", "Kind of pair"],
      ["words", "Detector", { type: "search" }],
    );
    const columns = {
      detector: "Detector",
      auroc: "AUROC",
      mean_regret: "Mean regret",
      worst_regret: "Worst regret",
      passes: "Forward passes",
    };
    const shown = box.appendChild(html("div"));
    let [key, sign] = ["auroc", -1];

    function draw() {
      const own = standings.filter((row) => row.network === form.network.value);
      offer(form.kind, distinct(own, "kind"), "near and far");
      const words = form.words.value.toLowerCase().trim();
      const rows = own
        .filter((row) => row.kind === form.kind.value)
        .filter((row) => [row.detector, row.key].some((name) => name.toLowerCase().includes(words)))
        .sort((a, b) => sign * (a[key] > b[key] ? 1 : -1))
        .map((row) => [
          row.run === "published" ? row.detector : `${row.detector} (${row.run})`,
          `${points(row.auroc)} [${points(row.low)},\u00a0${points(row.high)}]`,
          points(row.mean_regret),
          points(row.worst_regret),
          row.passes?.toFixed(1) ?? "",
        ]);
      const heads = Object.entries(columns).map(([name, title]) => {
        const arrow = name === key ? (sign > 0 ? " ▲" : " ▼") : "";
        const button = html("button", { name }, title + arrow);
        button.addEventListener("click", () => {
          [key, sign] = [name, name === key ? -sign : name === "auroc" ? -1 : 1];
          draw();
          shown.querySelector(`[name=${name}]`).focus();
        });
        return button;
      });
      shown.replaceChildren(rows.length ? table(heads, rows) : "No detector has that name.");
    }

    offer(form.network, distinct(standings, "network"), "All networks");
    form.addEventListener("input", draw);
    draw();
  }

  function toyTool(box, { cloud, dots }) {
    if (!cloud.length) return box.append("The run that this book shows has no cloud.");
    const places = distinct(cloud, "x").sort((a, b) => a - b);
    const [last, step] = [places.length - 1, places[1] - places[0]];
    const slider = { type: "range", min: 0, max: last, value: 0 };
    const form = controls(
      box,
      ["detector", "Background"],
      ["x", "Left to right", { ...slider, value: Math.round(last / 2) }],
      ["y", "Bottom to top", slider],
    );
    const [corner, side] = [places[0] - step / 2, step * places.length];
    const viewBox = `${corner} ${corner} ${side} ${side}`;
    const label = "Three classes in a plane, and the OOD cloud";
    const plane = svg("svg", { viewBox, role: "img", "aria-label": label, class: "plane" });
    const results = html("div", { "aria-live": "polite" });
    box.append(html("div", { class: "panes" }, plane, results));
    const colours = ["currentcolor", GREEN, PINK];
    const known = dots
      .filter((dot) => dot.label >= 0)
      .map((dot) => svg("circle", { cx: dot.x, cy: -dot.y, r: 0.07, fill: colours[dot.label], class: "dot" }));

    function draw() {
      const [x, y] = [places[form.x.value], places[form.y.value]];
      const tiles = cloud
        .filter((row) => row.detector === form.detector.value)
        .map((row) =>
          svg("rect", {
            x: row.x - step / 2,
            y: -row.y - step / 2,
            width: step,
            height: step,
            fill: row.auroc > 0.5 ? BLUE : ORANGE,
            opacity: 1.2 * Math.abs(row.auroc - 0.5),
          }),
        );
      plane.replaceChildren(...tiles, ...known, svg("circle", { cx: x, cy: -y, r: 0.5, class: "rule" }));
      const here = cloud.filter((row) => row.x === x && row.y === y);
      const rows = here.map((row) => [row.detector, points(row.auroc), points(row.caught)]);
      results.replaceChildren(table(["Detector", "AUROC", "Caught (%) at 5% false alarms"], rows));
    }

    onPoint(plane, ({ x, y }) => {
      [form.x.value, form.y.value] = [x, -y].map((at) => Math.round((at - places[0]) / step));
      draw();
    });
    offer(form.detector, distinct(cloud, "detector"), "MSP");
    form.addEventListener("input", draw);
    draw();
  }

  document.addEventListener("DOMContentLoaded", async () => {
    const boxes = document.querySelectorAll(".oodlib-explorer");
    if (!boxes.length) return;
    const index = await load("index").catch(() => {
      for (const box of boxes) box.append("The results could not be loaded. Reload the page.");
    });
    if (!index) return;
    scoresTool(document.getElementById("oodlib-scores"), index);
    leaderboardTool(document.getElementById("oodlib-leaderboard"), index);
    toyTool(document.getElementById("oodlib-toy"), index);
  });
})();
