// What the page is drawn from: the dashboard's last answer, and what the reader has chosen.

export const state = {
  view: null, // as experts/dashboard/view.py describes it
  answeredAt: 0,
  lost: false, // the dashboard did not answer last time
  chosen: null, // the picked pool
  query: "",
  pointed: undefined, // the span under the pointer, whose cells stand out
  byWork: false,
  expanded: new Set(), // groups that show all their spans
};

export const cellsOf = (group) => group.strips.flatMap((strip) => strip.cells);
export const allCells = () => state.view.groups.flatMap(cellsOf);
