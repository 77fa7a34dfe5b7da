// Marks objects on one image. A mark is { name, xyxy, fit, isBystander }, with [x1, y1, x2, y2] in frame pixels.
// A tap adds a point and a drag adds a box. Only a mark that the user has selected by a tap can be changed.

import { CaptionLayout, Viewport, computeDistance } from "./viewport.js";

const MAX_SCALE = 40;
const MIN_POINT_RADIUS_PX = 3;
const DOUBLE_TAP_MS = 400;
// In CSS pixels. `error` is the uncertainty of a tap. A box is tight if no side is shorter than `minTightSide`.
const MOUSE = { error: 6, reach: 8, minTightSide: 32 };
const TOUCH = { error: 12, reach: 16, minTightSide: 64 };
const MARK_COLOUR = "#ffe600";
const BYSTANDER_COLOUR = "#ff8cf0";
const OUTCOME_COLOURS = { miss: "#ff5252", "false alarm": "#ffb020", hit: "#3dff7a" };

const getCorners = ([x1, y1, x2, y2]) => [
  [x1, y1],
  [x2, y1],
  [x2, y2],
  [x1, y2],
];
const getCentre = ([x1, y1, x2, y2]) => [(x1 + x2) / 2, (y1 + y2) / 2];
const getShorterSide = ([x1, y1, x2, y2]) => Math.min(x2 - x1, y2 - y1);
// Negative inside the box.
const computeOutlineDistance = ([x, y], [x1, y1, x2, y2]) => Math.max(x1 - x, x - x2, y1 - y, y - y2);
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

export class BoxEditor {
  image = null;
  size = [1, 1];
  boxes = [];
  selected = null;
  outcomes = [];
  className = "";
  hasClassCaptions = false;
  isEditable = false;
  isPanning = false;
  #history = [];
  #preview = null;
  #tappedAtMs = -Infinity;

  constructor(canvas, onChange) {
    this.view = new Viewport(canvas, this, MAX_SCALE);
    this.onChange = () => {
      this.view.redraw();
      onChange();
    };
  }

  reset(size, boxes) {
    Object.assign(this, { image: null, size, boxes, selected: null, isPanning: false });
    this.#history = boxes.map((_, index) => structuredClone(boxes.slice(0, index)));
    this.view.fit();
  }

  get canUndo() {
    return this.#history.length > 0;
  }

  // The selected mark, or else the newest.
  get current() {
    return this.selected ?? this.boxes.at(-1);
  }

  // Every edit ends the selection, so that a key or a drag meant for the next object cannot change this one.
  #applyEdit(edit) {
    this.#history.push(structuredClone(this.boxes));
    edit();
    this.selected = null;
    this.onChange();
  }

  undo() {
    [this.boxes, this.selected] = [this.#history.pop() ?? this.boxes, null];
    this.onChange();
  }

  removeSelectedBox() {
    this.#applyEdit(() => (this.boxes = this.boxes.filter((box) => box !== this.selected)));
  }

  selectClass(name) {
    this.className = name;
    if (this.selected) this.#applyEdit(() => (this.selected.name = name));
    else this.onChange();
  }

  toggleBystander() {
    this.#applyEdit(() => (this.current.isBystander = !this.current.isBystander));
  }

  getBounds = () => [0, 0, ...this.size];

  startDrag(start, event) {
    if (!this.image || !this.isEditable || this.isPanning || event.button !== 0 || event.shiftKey) return null;
    const pointer = event.pointerType === "touch" ? TOUCH : MOUSE;
    const { target, transform } = this.#resolveDrag(start, pointer);
    const move = (point) => {
      if (!this.#preview && computeDistance(point, start) * this.view.scale < pointer.error) return;
      this.#preview = { target, box: { name: this.className, ...target, ...transform(point) } };
    };
    const cancel = () => (this.#preview = null);
    const end = () => {
      const box = this.#preview?.box;
      cancel();
      if (!this.isEditable) return;
      if (!box) this.#handleTap(start, pointer);
      else if (getShorterSide(box.xyxy) >= 1)
        this.#applyEdit(() => (target ? Object.assign(target, box) : this.boxes.push(box)));
      else if (!target && computeOutlineDistance(start, this.getBounds()) <= 0)
        this.#addPoint(getCentre(box.xyxy), pointer);
    };
    return { move, end, cancel };
  }

  // Return the mark that a drag from `start` changes, if any, and the function that gives the dragged fields.
  #resolveDrag(start, pointer) {
    const target = this.selected;
    if (target && target.fit !== "point") {
      const corners = getCorners(target.xyxy);
      const reach = Math.min(pointer.reach / this.view.scale, computeDistance(corners[0], corners[2]) / 3);
      const index = corners.findIndex((corner) => computeDistance(corner, start) <= reach);
      if (index >= 0) return { target, transform: this.#createResizeTransform(corners[(index + 2) % 4], pointer) };
    }
    if (target && this.#isOnMark(start, target, pointer, true))
      return { target, transform: this.#createMoveTransform(start, target.xyxy) };
    return { transform: this.#createResizeTransform(start, pointer) };
  }

  #isOnMark(point, box, pointer, includesInterior) {
    const { scale } = this.view;
    if (box.fit === "point") return computeDistance(point, getCentre(box.xyxy)) * scale <= pointer.error;
    const distance = computeOutlineDistance(point, box.xyxy) * scale;
    return distance <= 2 && (includesInterior || distance >= -pointer.reach);
  }

  // A tap well inside a box of another class marks a new object, such as a person in a boat.
  #handleTap(point, pointer) {
    const box = this.boxes.findLast((box) => this.#isOnMark(point, box, pointer, box.name === this.className));
    if (!box) {
      if (computeOutlineDistance(point, this.getBounds()) <= 0) this.#addPoint(point, pointer);
    } else if (box !== this.boxes.at(-1) || performance.now() - this.#tappedAtMs > DOUBLE_TAP_MS) {
      this.selected = box === this.selected ? null : box;
      this.onChange();
    }
  }

  #addPoint([x, y], pointer) {
    const radius = Math.max(MIN_POINT_RADIUS_PX, pointer.error / this.view.scale);
    const xyxy = [x - radius, y - radius, x + radius, y + radius];
    this.#tappedAtMs = performance.now();
    this.#applyEdit(() => this.boxes.push({ name: this.className, xyxy, fit: "point" }));
  }

  #createResizeTransform(anchor, pointer) {
    return (point) => {
      const xyxy = [Math.min, Math.max].flatMap((selectBound) =>
        point.map((value, axis) => clamp(selectBound(value, anchor[axis]), 0, this.size[axis])),
      );
      return { xyxy, fit: getShorterSide(xyxy) * this.view.scale >= pointer.minTightSide ? "tight" : "loose" };
    };
  }

  #createMoveTransform(start, xyxy) {
    const centre = getCentre(xyxy);
    return (point) => {
      const offset = point.map((value, axis) =>
        clamp(value - start[axis], -centre[axis], this.size[axis] - centre[axis]),
      );
      return { xyxy: xyxy.map((value, index) => value + offset[index % 2]) };
    };
  }

  draw(context) {
    if (!this.image) return;
    const { scale, origin } = this.view;
    context.imageSmoothingQuality = "high";
    context.drawImage(this.image, ...origin, ...this.size.map((length) => length * scale));
    const captions = new CaptionLayout(context, this.view.size);
    const marks = [...this.boxes.filter((box) => box !== this.#preview?.target), this.#preview?.box].filter(Boolean);
    for (const box of marks) {
      const colour = box.isBystander ? BYSTANDER_COLOUR : this.outcomes.length ? "#fff" : MARK_COLOUR;
      const classText = this.hasClassCaptions && !this.outcomes.length ? box.name : "";
      captions.add(this.#drawOutline(context, box, colour), box.isBystander ? "not crew" : classText, colour);
    }
    for (const [kind, colour] of Object.entries(OUTCOME_COLOURS)) {
      for (const outcome of this.outcomes.filter((outcome) => outcome.kind === kind))
        captions.add(this.#drawOutline(context, outcome, colour), kind, colour);
    }
    captions.draw();
    context.fillStyle = "#fff";
    const bounds = this.selected && !this.#preview && this.isEditable && this.#getScreenBounds(this.selected);
    for (const [x, y] of bounds ? getCorners(bounds) : []) context.fillRect(x - 4, y - 4, 8, 8);
  }

  #getScreenBounds({ xyxy, fit }) {
    const [x, y] = this.view.toScreen(getCentre(xyxy));
    const radius = TOUCH.error;
    if (fit === "point") return [x - radius, y - radius, x + radius, y + radius];
    return [xyxy.slice(0, 2), xyxy.slice(2)].flatMap(this.view.toScreen);
  }

  // Draw a ring around a point, or the outline of a box. Return its bounds on the screen.
  #drawOutline(context, box, colour) {
    const bounds = this.#getScreenBounds(box);
    const [left, top, right, bottom] = bounds;
    context.beginPath();
    context.roundRect(left - 1, top - 1, right - left + 2, bottom - top + 2, box.fit === "point" ? right - left : 0);
    for (const [strokeStyle, lineWidth] of [
      ["#000", 4],
      [colour, 2],
    ]) {
      Object.assign(context, { strokeStyle, lineWidth }).stroke();
    }
    return bounds;
  }
}
