// The score against each setting. A group's mean has a bar of one standard deviation either side.

// Up to this many values are each a tick.
const FEW_VALUES = 8;

// A sweep such as 0, 1e-5, 1e-4 is logarithmic too, with its zero set apart on the left.
function settingScale(sorted) {
  const positive = sorted.filter((value) => value > 0);
  const [low, middle, high] = [0, (positive.length - 1) >> 1, positive.length - 1].map((i) => positive[i]);
  const isLog = sorted[0] >= 0 && high >= 10 * low && middle < (low + high) / 3;
  if (!isLog) return numberAxis(extent(sorted), { isWhole: sorted.every(Number.isInteger) });
  const zero = sorted[0] === 0 ? low / Math.max(10, (high / low) ** 0.2) : low;
  const axis = numberAxis([zero, high], { isLog });
  const ticks = (count) => (zero === low ? axis.ticks(count)
    : [[axis.at(0), "0"], ...axis.ticks(count).filter(([place]) => place > axis.at(low / 2))]);
  return { at: axis.at, ticks, isLog };
}

function settingAxis(values) {
  const spellings = new Map(values.map((value) => [asNumber(value), value]));
  const distinct = [...spellings.keys()].sort(compareValues);
  // Two numbers are as far apart on any scale.
  const isNumeric = distinct.length > 2 && distinct.every(isNumber);
  const scale = isNumeric ? settingScale(distinct) : categoryAxis(distinct);
  // The ends are kept clear of the frame, so that their labels fit.
  const inset = (place) => (isNumeric ? 0.04 + 0.92 * place : place);
  const own = distinct.map((value) => [scale.at(value), written(spellings.get(value))]);
  const fit = (count) =>
    own.length <= FEW_VALUES && own.every(([place], i) => !i || place - own[i - 1][0] > 0.6 / count);
  return {
    isLog: scale.isLog,
    at: (value) => inset(scale.at(asNumber(value))),
    ticks: (count) => (fit(count) ? own : scale.ticks(count)).map(([place, label]) => [inset(place), label]),
  };
}

// Bars at one value would hide each other, so each gets a small offset in pixels.
function offsetsOf(groups, column) {
  const neighbours = new Map();
  for (const group of [...groups].sort((a, b) => a.id - b.id)) {
    const value = asNumber(group.values[column]);
    if (!neighbours.has(value)) neighbours.set(value, []);
    neighbours.get(value).push(group);
  }
  const room = Math.min(40, 120 / neighbours.size);
  return new Map([...neighbours.values()].flatMap((some) =>
    some.map((group, i) => [group, (i - (some.length - 1) / 2) * Math.min(7, room / some.length)])));
}

function settingPlot(column) {
  const scoreOf = (entry) => ({ value: asNumber(entry.values[0]), std: entry.cells?.[0].std });
  const canPlot = (entry) => isNumber(scoreOf(entry).value) && entry.values[column] !== null;
  const scoresOf = (some) => some.filter(canPlot).map(scoreOf);
  const numbersOf = (some, isLog) => sortedNumbers(scoresOf(some)
    .flatMap((score) => [score.value, ...edgesOf(score).filter((edge) => !isLog || edge > 0)]));
  const offsets = offsetsOf(isGrouped ? entries.filter(canPlot) : [], column);
  const place = (entry, x, y) => [x(entry.values[column]) + (offsets.get(entry) || 0), y(scoreOf(entry).value)];
  const xAxis = settingAxis(entries.filter(canPlot).map((entry) => entry.values[column]));
  const all = sortedNumbers(scoresOf(entries).map((score) => score.value));
  const isSuspect = (entry) => entry.state === "failed" || (entry.isGroup && entry.counted < entry.ids.length);
  return {
    title: columns[column].name,
    xName: `${columns[column].name}${xAxis.isLog ? " (log scale)" : ""}`,
    isLog: all[0] > 0 ? spansDecades(all) : undefined,
    axes: (isLog) => [xAxis, valueAxis(numbersOf(view.shown, isLog), numbersOf(shownLeaders(), isLog), isLog)],
    draw(pen, x, y) {
      for (const entry of view.shown.filter(canPlot).reverse()) {
        const isLeader = leaders.includes(entry);
        const colourName = isLeader ? leaderColour(entry) : isSuspect(entry) ? "failed" : "crowd";
        const [[left, top], [low, high]] = [place(entry, x, y), edgesOf(scoreOf(entry))];
        pen.globalAlpha = isLeader ? 1 : 0.5;
        if (isNumber(low)) stroke(pen, colourName, isLeader ? 1.5 : 1, () => segment(pen, left, y(low), left, y(high)));
        pen.fillStyle = colour(colourName);
        dot(pen, left, top, isLeader ? 4.5 : entries.length > 300 ? 2 : 3.5);
        pen.fill();
      }
    },
    highlight(pen, x, y) {
      if (canPlot(view.selected)) stroke(pen, "ink", 1.5, () => dot(pen, ...place(view.selected, x, y), 7));
    },
    spots(x, y, visit) {
      for (const entry of view.shown.filter(canPlot)) {
        const [left, top] = place(entry, x, y);
        visit(left, left, top, entry, () => `${columns[0].name} ${shownValue(entry, 0)}\n${settingsOf(entry)}`);
      }
    },
  };
}

function addSettings() {
  const settings = [...columns.keys()].filter((i) => columns[i].isSetting);
  if (!study.isScored || !settings.length) return;
  const made = section("settings", `${columns[0].name} against each setting`);
  if (study.lineage.length) made.append(element("p", {}, "Settings are those at the end."));
  made.append(chartGrid(settings.map((i) => () => settingPlot(i))));
}
