"""The training targets and loss.

Each object adds a Gaussian to the heatmap of its class, at its exact centre. The cells under the Gaussian
regress the object's box (generalized IoU). Their heatmap target is the Gaussian scaled by the IoU of the
predicted box (quality focal loss, Li et al. 2020), so a higher score also indicates a more accurate box.
"""

import numpy as np
import torch
from dataset import BICYCLE, IGNORED, PERSON, VEHICLE
from mosaic import MOSAIC_PX, Mosaic
from network import PERSON_STRIDE, VEHICLE_STRIDE, decode_boxes
from torch import Tensor
from torch.nn import functional

BOX_LOSS_WEIGHT = 1.5


def compute_total_loss(person_maps: Tensor, vehicle_maps: Tensor, mosaics: list[Mosaic]) -> Tensor:
    """Return the weighted sum of the person, vehicle and auxiliary bicycle losses."""
    person_maps, vehicle_maps = person_maps.float(), vehicle_maps.float()
    bicycle_targets = _build_targets(mosaics, BICYCLE, VEHICLE_STRIDE)
    return (
        _compute_class_loss(person_maps, mosaics, PERSON, PERSON_STRIDE)
        + 0.6 * _compute_class_loss(vehicle_maps, mosaics, VEHICLE, VEHICLE_STRIDE)
        + 0.15 * _compute_heatmap_loss(vehicle_maps[:, 5], *bicycle_targets[:2])
    )


def _compute_class_loss(maps: Tensor, mosaics: list[Mosaic], class_id: int, stride: int) -> Tensor:
    heatmap, loss_mask, boxes = _build_targets(mosaics, class_id, stride)
    batch_index, row, column = cells = torch.nonzero(heatmap > 0.1, as_tuple=True)
    cell_centres = (torch.stack([column, row], dim=1) + 0.5) * stride
    centre, size = decode_boxes(maps[batch_index, :4, row, column], cell_centres, stride)
    iou, giou = _compute_iou_and_giou(torch.cat([centre - size / 2, centre + size / 2], dim=1), boxes[cells])
    # Dividing by area ** 0.25 prevents a bus, which covers many cells, from outweighing a car.
    weights = heatmap[cells] / (boxes[cells][:, 2:] - boxes[cells][:, :2]).prod(dim=1) ** 0.25
    box_loss = ((1 - giou) * weights).sum() / weights.sum().clamp(min=1)
    heatmap[cells] *= (iou.detach() / 0.8).clamp(0.3, 1)
    return _compute_heatmap_loss(maps[:, 4], heatmap, loss_mask) + BOX_LOSS_WEIGHT * box_loss


def _compute_heatmap_loss(logits: Tensor, heatmap: Tensor, loss_mask: Tensor) -> Tensor:
    cross_entropy = functional.binary_cross_entropy_with_logits(logits, heatmap, reduction="none")
    return (
        3 * (cross_entropy * (logits.sigmoid() - heatmap).square() * loss_mask).sum() / (heatmap.sum() + 20)
    )


def _compute_iou_and_giou(predicted: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    low, high = torch.minimum(predicted, target), torch.maximum(predicted, target)
    intersection = (low[:, 2:] - high[:, :2]).clamp(min=0).prod(dim=1)
    hull = (high[:, 2:] - low[:, :2]).prod(dim=1)
    union = (
        (predicted[:, 2:] - predicted[:, :2]).prod(dim=1)
        + (target[:, 2:] - target[:, :2]).prod(dim=1)
        - intersection
    )
    return intersection / union, intersection / union - (hull - union) / hull


def _build_targets(mosaics: list[Mosaic], class_id: int, stride: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each cell's heatmap value, its loss mask, and the box of the object with the highest value."""
    grid_size = MOSAIC_PX // stride
    heatmap = np.zeros((len(mosaics), grid_size, grid_size), np.float32)
    loss_mask = np.ones_like(heatmap)
    boxes = np.zeros((*heatmap.shape, 4), np.float32)
    for index, mosaic in enumerate(mosaics):
        is_ignored = ~mosaic.is_target & ((mosaic.class_ids == class_id) | (mosaic.class_ids == IGNORED))
        for x1, y1, x2, y2 in (mosaic.xyxy[is_ignored] // stride).astype(int).tolist():
            loss_mask[index, y1 : y2 + 1, x1 : x2 + 1] = 0
        for box in mosaic.xyxy[mosaic.is_target & (mosaic.class_ids == class_id)].tolist():
            _add_object(heatmap[index], boxes[index], box, stride)
    loss_mask[heatmap > 0.1] = 1
    return torch.from_numpy(heatmap), torch.from_numpy(loss_mask), torch.from_numpy(boxes)


def _add_object(heatmap: np.ndarray, boxes: np.ndarray, box: list[float], stride: int) -> None:
    columns, x_gaussian = _compute_gaussian_1d(box[0] / stride, box[2] / stride, len(heatmap))
    rows, y_gaussian = _compute_gaussian_1d(box[1] / stride, box[3] / stride, len(heatmap))
    gaussian = y_gaussian[:, None] * x_gaussian
    boxes[rows, columns][gaussian > heatmap[rows, columns]] = box
    np.maximum(heatmap[rows, columns], gaussian, out=heatmap[rows, columns])


def _compute_gaussian_1d(start: float, end: float, grid_size: int) -> tuple[slice, np.ndarray]:
    """Return the cells and values, with a maximum of 1, of the Gaussian for `start` to `end` (in cells)."""
    centre, sigma = (start + end) / 2, 0.3 + 0.09 * (end - start)
    first, stop = max(int(centre - 3 * sigma), 0), min(int(centre + 3 * sigma) + 1, grid_size)
    gaussian = np.exp(-0.5 * ((np.arange(first, stop) + 0.5 - centre) / sigma) ** 2)
    return slice(first, stop), gaussian / gaussian.max()
