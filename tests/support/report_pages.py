"""Check the layout of a report in a browser."""

PHONE_VIEWPORT = {"width": 390, "height": 844}
MIN_LABEL_SIZE_PX = 10


def assert_fits_phone(page):
    """Assert that no card cell of `page` is off screen at 390 px, and that every chart label is legible."""
    page.set_viewport_size(PHONE_VIEWPORT)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_VIEWPORT["width"]
    right_edges_px = page.locator(".cards td").evaluate_all(
        "cells => cells.map((cell) => cell.getBoundingClientRect().right)"
    )
    assert max(right_edges_px) <= PHONE_VIEWPORT["width"]
    label_sizes_px = page.locator("svg text").evaluate_all(
        """labels => labels.map((label) => {
            const { a, b } = label.getScreenCTM();
            return parseFloat(getComputedStyle(label).fontSize) * Math.hypot(a, b);
        })"""
    )
    assert min(label_sizes_px) >= MIN_LABEL_SIZE_PX
