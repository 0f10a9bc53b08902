// An axis has at(value), from 0 to 1, and ticks(count), a list of [place, label].

const sortedNumbers = (values) => Float64Array.from(values.filter(isNumber)).sort();

function extent(values) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) {
    low = Math.min(low, value);
    high = Math.max(high, value);
  }
  return low <= high ? [low, high] : [0, 1];
}

function multiples(stride, low, high) {
  const first = Math.ceil(low / stride);
  const length = Math.min(Math.floor(high / stride) - first + 1, 100) || 0;
  return Array.from({ length }, (_, i) => Number(((first + i) * stride).toPrecision(12)));
}

function roundStride(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return [1, 2, 5, 10].find((factor) => factor * power >= least) * power;
}

function logTicks(low, high, count) {
  const stride = Math.max(1, Math.ceil((high - low) / count));
  const factors = (high - low) * 3 <= count + 1 ? [1, 2, 5] : [1];
  return multiples(stride, Math.floor(low), high)
    .flatMap((power) => factors.map((factor) => Number(`${factor}e${power}`)))
    .filter((value) => Math.log10(value) >= low && Math.log10(value) <= high);
}

function tickLabel(value) {
  return value && (Math.abs(value) >= 1e7 || Math.abs(value) < 1e-4) ? value.toExponential() : `${value}`;
}

function numberAxis([least, most], { isLog = false, isWhole = false } = {}) {
  const scaled = isLog ? Math.log10 : (value) => value;
  const margin = (scaled(most) / 25 - scaled(least) / 25) || Math.abs(scaled(most)) / 10 || 1;
  const [low, high] = [scaled(least) - margin, scaled(most) + margin];
  const evenTicks = (from, to, count) =>
    multiples(Math.max(roundStride((to - from) / count), isWhole ? 1 : 0), from, to);
  return {
    at: (value) => (scaled(Math.min(Math.max(value, least), most)) - low) / (high - low),
    ticks(count) {
      let values = isLog ? logTicks(low, high, count) : evenTicks(low, high, count);
      if (isLog && values.length < 2) values = evenTicks(10 ** low, 10 ** high, count);
      return values.map((value) => [(scaled(value) - low) / (high - low), tickLabel(value)]);
    },
  };
}

function categoryAxis(values) {
  const places = new Map(values.map((value, i) => [value, (i + 0.5) / values.length]));
  return {
    at: (value) => places.get(value),
    ticks: (count) => values
      .filter((_, i) => i % Math.ceil(values.length / count) === 0)
      .map((value) => [places.get(value), written(value)]),
  };
}

function spansDecades(sorted) {
  const [low, middle, high] = [0, sorted.length >> 1, sorted.length - 1].map((i) => sorted[i]);
  return low > 0 && high >= 20 * low && middle < (low + high) / 4;
}

// One member that diverged would flatten all the others, so values far from the rest are drawn at
// the edge. Those in `kept` never are.
function valueAxis(sorted, kept, isLog) {
  const [scaled, unscaled] = isLog ? [Math.log10, (x) => 10 ** x] : [(x) => x, (x) => x];
  const quartile = (which) => scaled(sorted[Math.floor(((sorted.length - 1) * which) / 4)]);
  const reach = 10 * (quartile(3) - quartile(1));
  const [from, to] = [unscaled(quartile(1) - reach), unscaled(quartile(3) + reach)];
  const near = extent([...kept, ...sorted.filter((value) => value >= from && value <= to)]);
  const isCut = reach > 0 && quartile(4) - quartile(0) > 10 * (scaled(near[1]) - scaled(near[0]));
  return { ...numberAxis(isCut ? near : extent(sorted), { isLog }), isCut };
}
