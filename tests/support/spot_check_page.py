"""Operates the spot-check pane of the crew's page in a browser. Coordinates are in frame pixels."""

from playwright.sync_api import expect

from support.flights import FRAME_SIZE

LAPTOP = {"width": 1366, "height": 768}
TABLET = {"width": 820, "height": 1180}
PHONE = {"width": 390, "height": 800}


def frame_to_viewport(tab, x, y, size=FRAME_SIZE):
    """Convert frame pixels to viewport coordinates, at the initial zoom."""
    canvas = tab.locator("#check-canvas").bounding_box()
    scale = min(canvas["width"] / size[0], canvas["height"] / size[1])
    return (
        canvas["x"] + canvas["width"] / 2 + (x - size[0] / 2) * scale,
        canvas["y"] + canvas["height"] / 2 + (y - size[1] / 2) * scale,
    )


def drag_mouse(tab, x1, y1, x2, y2, size=FRAME_SIZE):
    tab.mouse.move(*frame_to_viewport(tab, x1, y1, size))
    tab.mouse.down()
    tab.mouse.move(*frame_to_viewport(tab, x2, y2, size), steps=2)
    tab.mouse.up()


def click_centre(tab, xyxy):
    x1, y1, x2, y2 = xyxy
    tab.mouse.click(*frame_to_viewport(tab, (x1 + x2) / 2, (y1 + y2) / 2))


def open_spot_checks(tab, station):
    tab.goto(station.url)
    tab.click("#show-checks")
    wait_for_drawing_step(tab)


def wait_for_drawing_step(tab):
    expect(tab.locator("#cant-tell")).to_be_enabled()
    expect(tab.locator("#checks")).to_have_attribute("data-step", "drawing")
    tab.evaluate("new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)))")
