// Learning curves. A group's curve is its members' mean, in a band of one standard deviation.

// With more groups than this, only the leaders' bands are drawn.
const MOST_BANDS = 12;

// A member's curve holds steps and values in turn, and a group's also the spread and the count. A
// value that was not finite is null, and leaves a gap.
function pointsOf(entry, column) {
  const [curve, stride] = [entry.curves[column], entry.isGroup ? 4 : 2];
  entry.points = entry.points || [];
  entry.points[column] = entry.points[column] || Array.from({ length: curve.length / stride }, (_, i) => {
    const [step, value, std, count] = curve.slice(i * stride, (i + 1) * stride);
    return { step, value, std, count };
  });
  return entry.points[column];
}

// The stretches of neighbouring points that pass the test.
function stretches(points, passes) {
  const found = [[]];
  for (const point of points) {
    if (passes(point)) found[found.length - 1].push(point);
    else if (found[found.length - 1].length) found.push([]);
  }
  return found.filter((stretch) => stretch.length);
}

function traceLine(pen, points, x, y) {
  const [left, top] = [x(points[0].step), y(points[0].value)];
  if (points.length === 1) segment(pen, left - 2, top, left + 2, top);
  else pen.moveTo(left, top);
  for (const { step, value } of points.slice(1)) pen.lineTo(x(step), y(value));
}

// Where some members have no value, the mean is of the others alone. It is dashed there.
function drawCurve(pen, points, x, y, colourName, width) {
  const hasValue = (point) => point.value !== null;
  const draw = (passes) => stroke(pen, colourName, width, () =>
    stretches(points, passes).forEach((stretch) => traceLine(pen, stretch, x, y)));
  const most = points.reduce((count, point) => Math.max(count, point.count ?? 0), 0);
  const isOfAll = (point) => hasValue(point) && (point.count ?? 0) === most;
  pen.lineJoin = "round";
  if (points.some((point) => hasValue(point) && !isOfAll(point))) {
    pen.setLineDash([5, 4]);
    draw(hasValue);
    pen.setLineDash([]);
  }
  draw(isOfAll);
}

const edgesOf = ({ value, std }) => (isNumber(std) ? [value - std, value + std] : []);

function drawBand(pen, points, x, y, colourName, opacity) {
  Object.assign(pen, { fillStyle: colour(colourName), globalAlpha: opacity });
  for (const stretch of stretches(points, (point) => isNumber(point.std))) {
    pen.beginPath();
    for (const { step, value, std } of stretch) pen.lineTo(x(step), y(value + std));
    for (const { step, value, std } of stretch.reverse()) pen.lineTo(x(step), y(value - std));
    pen.fill();
  }
  pen.globalAlpha = 1;
}

function describePoint({ step, value, std, count }, axis) {
  const spread = isNumber(std) ? ` \u00b1 ${written(std)}` : "";
  const mean = count ? `, mean of ${count}` : "";
  return `${written(value)}${spread} at ${axis} ${step}${mean}`;
}

// Groups have fewer columns than members.
const placeForMembers = (column) => study.ofMembers.columns.findIndex(({ index }) => index === columns[column].index);

function curvePlot(column) {
  const { name, axis } = columns[column];
  const ofMembers = placeForMembers(column);
  const curveOf = (entry) => pointsOf(entry, column);
  const banded = () => (!isGrouped ? [] : view.shown.length > MOST_BANDS ? shownLeaders() : view.shown);
  const valuesOf = (some) => some.flatMap(curveOf).map((point) => point.value);
  // The bands need room, and so do the members of whichever group is chosen.
  const aroundMeans = () => (isGrouped ? view.shown : []).flatMap((group) => group.members)
    .filter((member) => member.rank).flatMap((member) => pointsOf(member, ofMembers)).map((point) => point.value)
    .concat(banded().flatMap(curveOf).flatMap(edgesOf));
  const all = sortedNumbers(valuesOf(entries));
  return {
    title: name,
    xName: axis,
    height: 290,
    isLog: all[0] > 0 ? spansDecades(all) : undefined,
    axes(isLog) {
      const around = aroundMeans().filter((value) => !isLog || value > 0);
      const values = view.shown === members ? all : sortedNumbers(valuesOf(view.shown).concat(around));
      const steps = view.shown.flatMap(curveOf).map((point) => point.step);
      return [
        numberAxis(extent(steps), { isWhole: steps.every(Number.isInteger) }),
        valueAxis(values, sortedNumbers(valuesOf(shownLeaders().slice(-1))), isLog),
      ];
    },
    draw(pen, x, y) {
      for (const group of banded()) {
        const isLeader = leaders.includes(group);
        drawBand(pen, curveOf(group), x, y, isLeader ? leaderColour(group) : "crowd", isLeader ? 0.16 : 0.1);
      }
      pen.globalAlpha = Math.min(0.6, Math.max(0.1, 3 / Math.sqrt(view.shown.length)));
      // Lines one device pixel wide take the browser's quick path.
      for (const entry of view.shown) drawCurve(pen, curveOf(entry), x, y, "crowd", 1 / devicePixelRatio);
      pen.globalAlpha = 1;
      for (const entry of shownLeaders()) drawCurve(pen, curveOf(entry), x, y, leaderColour(entry), 1.5);
    },
    highlight(pen, x, y) {
      const entry = view.selected;
      if (entry.isGroup) {
        if (!banded().includes(entry)) drawBand(pen, curveOf(entry), x, y, leaderColour(entry), 0.14);
        pen.globalAlpha = Math.min(0.5, Math.max(0.1, 1.5 / Math.sqrt(entry.members.length)));
        for (const member of entry.members) {
          drawCurve(pen, pointsOf(member, ofMembers), x, y, leaderColour(entry), 1 / devicePixelRatio);
        }
        pen.globalAlpha = 1;
      }
      drawCurve(pen, curveOf(entry), x, y, leaderColour(entry), 3);
    },
    spots(x, y, visit) {
      for (const entry of view.shown) {
        for (const point of curveOf(entry)) {
          if (point.value === null) continue;
          visit(x(point.step), x(point.step), y(point.value), entry, () =>
            `${describePoint(point, axis)}\n${settingsOf(entry)}`);
        }
      }
    },
  };
}

function groupLegend() {
  const keys = leaders.map((group) => element("span", {}, swatch(leaderColour(group)), settingsOf(group)));
  return [
    element("p", {}, `Bands are one standard deviation either side of the mean. A mean is dashed where some
      ${study.noun}s have no value. Thin coloured lines are the chosen group's ${study.noun}s.`),
    entries.length > 1 ? element("div", { className: "legend" }, ...keys) : "",
  ];
}

function addCurves() {
  const hasCurves = (place) => members.some((member) => member.curves[place].length > 2);
  const drawn = [...columns.keys()]
    .filter((i) => !columns[i].isSetting && !columns[i].isCounter && hasCurves(placeForMembers(i)));
  if (!drawn.length) return;
  section("curves", "Learning curves", ...(isGrouped ? groupLegend() : []),
    chartGrid(drawn.map((i) => () => curvePlot(i))));
}
