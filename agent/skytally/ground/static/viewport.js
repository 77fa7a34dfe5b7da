// A canvas with zoom and pan by wheel, drag and pinch, shared by the map and the box editor.
// World coordinates are in the owner's units; screen coordinates are in CSS pixels.

export class Viewport {
  scale = 1;
  origin = [0, 0];
  isAutoFit = true;
  #pointers = new Map();
  #drag = null;
  #isRedrawQueued = false;

  // `owner` implements getBounds() and draw(context), and optionally startDrag(point, event) to handle a drag itself.
  constructor(canvas, owner, maxScale) {
    Object.assign(this, { canvas, owner, maxScale });
    new ResizeObserver(() => this.redraw()).observe(canvas);
    canvas.onpointerdown = (event) => this.#handlePointerDown(event);
    // Otherwise Chromium treats a fast drag as a fling, and consumes the next tap to stop it.
    canvas.addEventListener("touchmove", (event) => event.preventDefault(), { passive: false });
    canvas.onpointermove = (event) => this.#handlePointerMove(event);
    canvas.onpointerup = canvas.onpointercancel = (event) => this.#handlePointerUp(event);
    canvas.oncontextmenu = (event) => event.preventDefault();
    canvas.addEventListener(
      "wheel",
      (event) => {
        event.preventDefault();
        this.zoom(Math.exp(-Math.max(-120, Math.min(120, event.deltaY)) / 400), [event.offsetX, event.offsetY]);
      },
      { passive: false },
    );
  }

  get size() {
    return [this.canvas.clientWidth, this.canvas.clientHeight];
  }

  toScreen = (point) => point.map((value, axis) => value * this.scale + this.origin[axis]);
  toWorld = (point) => point.map((value, axis) => (value - this.origin[axis]) / this.scale);

  fit() {
    this.isAutoFit = true;
    this.#applyAutoFit();
    this.redraw();
  }

  #computeFitTransform() {
    const [x1, y1, x2, y2] = this.owner.getBounds();
    const [width, height] = this.size;
    const scale = Math.min(width / (x2 - x1), height / (y2 - y1), this.maxScale);
    return { scale, origin: [(width - (x1 + x2) * scale) / 2, (height - (y1 + y2) * scale) / 2] };
  }

  #applyAutoFit() {
    if (this.isAutoFit && this.canvas.clientWidth) Object.assign(this, this.#computeFitTransform());
  }

  zoom(factor, anchor = this.size.map((length) => length / 2)) {
    const worldAnchor = this.toWorld(anchor);
    this.scale = Math.max(this.#computeFitTransform().scale / 2, Math.min(this.maxScale, this.scale * factor));
    this.origin = anchor.map((value, axis) => value - worldAnchor[axis] * this.scale);
    this.pan([0, 0]);
  }

  pan(offset) {
    this.origin = this.origin.map((value, axis) => value + offset[axis]);
    this.isAutoFit = false;
    this.redraw();
  }

  redraw() {
    if (this.#isRedrawQueued) return;
    this.#isRedrawQueued = true;
    requestAnimationFrame(() => {
      this.#isRedrawQueued = false;
      if (this.size.includes(0)) return;
      this.#applyAutoFit();
      [this.canvas.width, this.canvas.height] = this.size.map((length) => Math.round(length * devicePixelRatio));
      const context = this.canvas.getContext("2d");
      context.scale(devicePixelRatio, devicePixelRatio);
      this.owner.draw(context);
    });
  }

  #handlePointerDown(event) {
    const point = [event.offsetX, event.offsetY];
    this.canvas.setPointerCapture(event.pointerId);
    this.#pointers.set(event.pointerId, point);
    this.#drag?.cancel(); // A second pointer starts a pinch and cancels the box.
    this.#drag = this.#pointers.size === 1 ? this.owner.startDrag?.(this.toWorld(point), event) : null;
    this.redraw();
  }

  #handlePointerMove(event) {
    const previousPoint = this.#pointers.get(event.pointerId);
    if (!previousPoint) return;
    const point = [event.offsetX, event.offsetY];
    const otherPoint = [...this.#pointers.values()].find((pointer) => pointer !== previousPoint);
    this.#pointers.set(event.pointerId, point);
    if (this.#drag) this.#drag.move(this.toWorld(point));
    else this.pan(point.map((value, axis) => (value - previousPoint[axis]) / this.#pointers.size));
    if (otherPoint) {
      const midpoint = point.map((value, axis) => (value + otherPoint[axis]) / 2);
      this.zoom(computeDistance(point, otherPoint) / Math.max(1, computeDistance(previousPoint, otherPoint)), midpoint);
    }
    this.redraw();
  }

  #handlePointerUp(event) {
    this.#pointers.delete(event.pointerId);
    this.#drag?.[event.type === "pointerup" ? "end" : "cancel"]();
    this.#drag = null;
    this.redraw();
  }
}

export const computeDistance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);

const CAPTION_FONT = "700 13px system-ui, sans-serif";
const CAPTION_HEIGHT_PX = 15;
// The wider gap clears the ring of a tap around a small box.
const CAPTION_GAPS_PX = [4, 14];

const isOverlapping = (a, b) => a[0] < b[2] && b[0] < a[2] && a[1] < b[3] && b[1] < a[3];

// Places each caption beside its box, clear of all boxes and earlier captions. One that does not fit is omitted.
export class CaptionLayout {
  #entries = [];

  constructor(context, canvasSize) {
    Object.assign(this, { context, canvasSize });
  }

  // `bounds` is [x1, y1, x2, y2] on the screen. With an empty `text`, it is only kept clear.
  add(bounds, text, colour) {
    this.#entries.push({ bounds, text, colour });
  }

  draw() {
    const [canvasWidth, canvasHeight] = this.canvasSize;
    const occupied = this.#entries.map(({ bounds }) => bounds);
    this.context.font = CAPTION_FONT;
    for (const { bounds, text, colour } of this.#entries.filter(({ text }) => text)) {
      const [left, top, right, bottom] = bounds;
      const { width } = this.context.measureText(text);
      const area = CAPTION_GAPS_PX.flatMap((gap) => [
        [left, top - gap - CAPTION_HEIGHT_PX],
        [left, bottom + gap],
        [right + gap, top],
        [left - gap - width, top],
      ])
        .map(([x, y]) => [x, y, x + width, y + CAPTION_HEIGHT_PX])
        .filter(([x1, y1, x2, y2]) => x1 >= 0 && y1 >= 0 && x2 <= canvasWidth && y2 <= canvasHeight)
        .find((candidate) => !occupied.some((other) => isOverlapping(candidate, other)));
      if (!area) continue;
      occupied.push(area);
      drawCaption(this.context, text, [area[0], area[3] - 3], colour, "#000");
    }
  }
}

export function drawCaption(context, text, [x, y], textColour, outlineColour) {
  context.font = CAPTION_FONT;
  context.lineJoin = "round";
  context.lineWidth = 4;
  context.strokeStyle = outlineColour;
  context.strokeText(text, x, y);
  context.fillStyle = textColour;
  context.fillText(text, x, y);
}
