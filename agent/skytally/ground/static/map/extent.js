// The bounds that Fit shows. Positions are grouped into clusters, so that a GPS glitch can be left out.

const CELL_DEG = 0.005;
const MIN_CLUSTER_POSITIONS = 10;
const MAX_CLUSTER_DISTANCE_M = 100_000;
const MAX_FOOTPRINT_OFFSET_DEG = 0.005;
const NEIGHBOUR_OFFSETS = [-1, 0, 1].flatMap((row) => [-1, 0, 1].map((column) => [row, column]));

const copyBounds = (bounds) => L.latLngBounds(bounds.getSouthWest(), bounds.getNorthEast());

export class PositionGrid {
  cells = new Map();

  // `vertices` are the position's footprint. Those towards the horizon do not extend the bounds.
  addPosition(latLng, vertices = []) {
    const [row, column] = [Math.round(latLng.lat / CELL_DEG), Math.round(latLng.lng / CELL_DEG)];
    const key = `${row}/${column}`;
    if (!this.cells.has(key)) this.cells.set(key, { row, column, count: 0, bounds: L.latLngBounds([latLng]) });
    const cell = this.cells.get(key);
    cell.count += 1;
    cell.bounds.extend(latLng);
    for (const vertex of vertices) if (vertex.equals(latLng, MAX_FOOTPRINT_OFFSET_DEG)) cell.bounds.extend(vertex);
  }
}

// Returns the connected groups of occupied cells of `grids`, each with its position count and bounds.
function findClusters(grids) {
  const unvisited = grids.map((grid) => new Map(grid.cells));
  const clusters = [];
  for (const cells of unvisited) {
    for (const seed of cells.values()) {
      const cluster = { count: 0, bounds: copyBounds(seed.bounds) };
      const queue = [seed];
      for (const { row, column } of queue) {
        for (const [rowOffset, columnOffset] of NEIGHBOUR_OFFSETS) {
          const key = `${row + rowOffset}/${column + columnOffset}`;
          for (const candidates of unvisited.filter((other) => other.has(key))) {
            const cell = candidates.get(key);
            candidates.delete(key);
            queue.push(cell);
            cluster.count += cell.count;
            cluster.bounds.extend(cell.bounds);
          }
        }
      }
      clusters.push(cluster);
    }
  }
  return clusters;
}

// Returns the bounds of the search in `grids`, or null, and the number of outliers that they exclude.
// The search is around the largest cluster, preferring one with any of `dronePositions`.
export function computeExtent(grids, dronePositions) {
  const clusters = findClusters(grids);
  if (!clusters.length) return { bounds: null, outlierCount: 0 };
  const getRank = ({ count, bounds }) => {
    if (bounds.contains([0, 0])) return -1; // what a receiver reports without a fix
    return Number(count >= MIN_CLUSTER_POSITIONS && dronePositions.some((latLng) => bounds.contains(latLng)));
  };
  const main = clusters.reduce((a, b) => ((getRank(b) - getRank(a) || b.count - a.count) > 0 ? b : a));
  const diagonal_m = main.bounds.getSouthWest().distanceTo(main.bounds.getNorthEast());
  const isInlier = ({ count, bounds }) => {
    const isLarge = count >= Math.min(MIN_CLUSTER_POSITIONS, main.count / 2);
    const distance_m = bounds.getCenter().distanceTo(main.bounds.getCenter());
    return distance_m <= Math.max(2 * diagonal_m, isLarge ? MAX_CLUSTER_DISTANCE_M : 0);
  };
  return {
    bounds: clusters.filter(isInlier).reduce((union, { bounds }) => union.extend(bounds), copyBounds(main.bounds)),
    outlierCount: clusters.reduce((sum, cluster) => sum + (isInlier(cluster) ? 0 : cluster.count), 0),
  };
}
