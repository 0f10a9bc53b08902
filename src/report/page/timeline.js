// A bar for each attempt, on each device that it had.

const STATE_COLOURS = new Map([
  ["done", "done"], ["stopped", "stopped"], ["running", "running"], ["failed", "failed"],
  ["paused", "paused"], ["repeated", "repeated"], ["cancelled", "crowd"], ["interrupted", "crowd"],
]);

function barsOf(member) {
  return member.attempts.flatMap(({ node, gpus, state, start, end }) =>
    (gpus ? gpus.split(",").map((gpu) => `GPU ${gpu}`) : ["CPU"]).map((device) => ({
      member,
      state,
      start,
      seconds: end === null ? null : end - start,
      device: `${node} ${device}`.trim(),
    })));
}

// Sets `from` and `to`. A run may be resumed days later, so a long pause is cut out.
function placeInTime(bars) {
  const LONG_PAUSE = 60;
  let [origin, busyUntil] = [bars[0].start, bars[0].start];
  const pauses = [];
  for (const bar of bars) {
    if (bar.start - busyUntil > LONG_PAUSE) {
      pauses.push(busyUntil - origin);
      origin += bar.start - busyUntil;
    }
    bar.from = bar.start - origin;
    bar.to = bar.from + bar.seconds;
    busyUntil = Math.max(busyUntil, bar.start + bar.seconds);
  }
  return { pauses, length: busyUntil - origin };
}

// Sets `row`. Jobs that shared a device lie side by side in its band.
function placeInRows(bars) {
  const devices = new Map();
  for (const bar of bars) {
    if (!devices.has(bar.device)) devices.set(bar.device, { name: bar.device, freeFrom: [] });
    const { freeFrom } = devices.get(bar.device);
    const free = freeFrom.findIndex((time) => time <= bar.from + 1e-3);
    bar.row = free < 0 ? freeFrom.length : free;
    freeFrom[bar.row] = bar.to;
  }
  const bands = [...devices.values()].sort((a, b) => compareValues(a.name, b.name));
  let rows = 0;
  for (const band of bands) {
    band.first = rows;
    rows += band.freeFrom.length;
  }
  for (const bar of bars) bar.row += devices.get(bar.device).first;
  return { bands, rows };
}

function timeAxis(length) {
  const STRIDES = [1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600];
  return {
    at: (time) => (time / length) * 0.99,
    ticks(count) {
      const least = (1.5 * length) / count;
      const stride = least < 1 ? roundStride(least)
        : STRIDES.find((seconds) => seconds >= least) || 3600 * roundStride(least / 3600);
      return multiples(stride, 0, length).map((time) => [this.at(time), duration(time)]);
    },
  };
}

function timelinePlot(bars) {
  const { pauses, length } = placeInTime(bars);
  const { bands, rows } = placeInRows(bars);
  const at = (row) => 1 - row / rows;
  const yAxis = {
    at,
    spacing: 12,
    rules: [...bands.map((band) => [at(band.first)]), [0]],
    ticks: (count) => bands
      .filter((_, i) => i % Math.ceil(bands.length / count) === 0)
      .map((band) => [at(band.first + band.freeFrom.length / 2), band.name]),
  };
  const box = (bar, x, y) => {
    const height = y(1) - y(0);
    const gap = Math.min(height / 8, 2);
    return [x(bar.from), y(bar.row) + gap, Math.max(x(bar.to) - x(bar.from) - 1, 1), height - 2 * gap];
  };
  return {
    title: "",
    xName: pauses.length ? "time, with gaps cut out at the dashed lines" : "time",
    height: 50 + Math.min(26 * rows, Math.max(480, 16 * bands.length), 2000),
    axes: () => [timeAxis(length || 1), yAxis],
    draw(pen, x, y) {
      const shown = new Set(view.shown);
      for (const bar of bars) {
        pen.globalAlpha = shown.has(entryOf(bar.member)) ? 1 : 0.15;
        pen.fillStyle = colour(STATE_COLOURS.get(bar.state) || "crowd");
        pen.fillRect(...box(bar, x, y));
      }
      pen.globalAlpha = 1;
      pen.setLineDash([4, 4]);
      stroke(pen, "ink", 1, () => pauses.forEach((time) => segment(pen, x(time), y(0), x(time), y(rows))));
    },
    highlight(pen, x, y) {
      const own = bars.filter((bar) => entryOf(bar.member) === view.selected);
      stroke(pen, "ink", 2, () => own.forEach((bar) => pen.rect(...box(bar, x, y))));
    },
    spots(x, y, visit) {
      for (const bar of bars) {
        const time = () => (bar.seconds === null ? "an unknown time" : duration(bar.seconds));
        visit(x(bar.from), x(bar.to), y(bar.row + 0.5), bar.member, () =>
          `${bar.state}, ${time()} on ${bar.device}\n${settingsOf(bar.member)}`);
      }
    },
  };
}

function addTimeline() {
  const bars = members.flatMap(barsOf).sort((a, b) => a.start - b.start);
  if (!bars.length) return;
  const legend = [...STATE_COLOURS]
    .filter(([state]) => bars.some((bar) => bar.state === state))
    .flatMap(([state, name]) => [swatch(name), state === "repeated" ? "an earlier attempt" : state]);
  section("timeline", "Timeline", element("p", {}, ...legend), chart(timelinePlot(bars)));
}
