"""A small heatmap detector: a convolutional backbone down to stride 32, and a top-down path to stride 4.

People are predicted at stride 4, vehicles at stride 8. An auxiliary bicycle heatmap, which is not exported,
stops the network from classifying bicycles as people. Channel counts are multiples of 16 and the only
activation is ReLU, which ONNX Runtime fuses into its fastest convolutions.

The attribute names of the modules are checkpoint keys, and tensor names in the exported ONNX file.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

PERSON_STRIDE, VEHICLE_STRIDE = 4, 8
PRIOR_LOGIT = -5.0


class ConvBatchNorm(nn.Module):
    """Convolution and batch normalization. The kernel is stored as a matrix, which Muon requires."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> None:
        super().__init__()
        self.kernel_size, self.stride = kernel_size, stride
        self.matrix = nn.Parameter(
            nn.init.kaiming_normal_(torch.empty(out_channels, kernel_size * kernel_size * in_channels))
        )
        self.norm = nn.BatchNorm2d(out_channels, momentum=0.03)

    def forward(self, features: Tensor) -> Tensor:
        kernel = self.matrix.view(len(self.matrix), self.kernel_size, self.kernel_size, -1).permute(
            0, 3, 1, 2
        )
        return self.norm(functional.conv2d(features, kernel, None, self.stride, self.kernel_size // 2))


class BackboneStage(nn.Module):
    """A stride-2 convolution followed by `depth` residual convolutions."""

    def __init__(self, in_channels: int, out_channels: int, depth: int) -> None:
        super().__init__()
        self.down = ConvBatchNorm(in_channels, out_channels, stride=2)
        self.blocks = nn.ModuleList(ConvBatchNorm(out_channels, out_channels) for _ in range(depth))

    def forward(self, features: Tensor) -> Tensor:
        features = self.down(features).relu_()
        for block in self.blocks:
            features = block(features).add_(features).relu_()
        return features


class TopDownMerge(nn.Module):
    """Upsamples a coarse feature map and adds it to the next finer one."""

    def __init__(self, coarse_channels: int, fine_channels: int, kernel_size: int) -> None:
        super().__init__()
        self.narrow = ConvBatchNorm(coarse_channels, fine_channels, kernel_size=1)
        self.mix = ConvBatchNorm(fine_channels, fine_channels, kernel_size)

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        return self.mix(functional.interpolate(self.narrow(coarse), scale_factor=2.0) + fine).relu_()


class HeatmapNetwork(nn.Module):
    """Outputs a person map and a vehicle map: four box channels (see `decode_boxes`), then heatmap logits."""

    def __init__(self) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            [
                BackboneStage(1, 16, 0),
                BackboneStage(16, 32, 1),
                BackboneStage(32, 48, 1),
                BackboneStage(48, 80, 2),
                BackboneStage(80, 112, 2),
            ]
        )
        self.merge_16 = TopDownMerge(112, 80, 3)
        self.merge_8 = TopDownMerge(80, 48, 3)
        self.merge_4 = TopDownMerge(48, 32, 3)
        self.people, self.vehicles = _build_head(32, heatmap_count=1), _build_head(48, heatmap_count=2)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        pyramid = [images - 0.5]
        for stage in self.stages:
            pyramid.append(stage(pyramid[-1]))
        stride_4, stride_8, stride_16, stride_32 = pyramid[2:]
        stride_8 = self.merge_8(self.merge_16(stride_32, stride_16), stride_8)
        return self.people(self.merge_4(stride_8, stride_4)), self.vehicles(stride_8)


def _build_head(in_channels: int, heatmap_count: int) -> nn.Conv2d:
    head = nn.Conv2d(in_channels, 4 + heatmap_count, 1)
    nn.init.normal_(head.weight, std=0.01)
    with torch.no_grad():
        head.bias.copy_(torch.tensor([0.0] * 4 + [PRIOR_LOGIT] * heatmap_count))
    return head


def decode_boxes(box_channels: Tensor, cell_centres: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    """Return the centres and sizes, in pixels, of the boxes encoded along axis 1 of `box_channels`."""
    return cell_centres + box_channels[:, :2] * stride, box_channels[:, 2:4].exp() * (4.0 * stride)


def _compute_cell_centres(height: int, width: int, stride: int) -> Tensor:
    """Return the x and y of every cell's centre in pixels, with the shape [1, 2, cells]."""
    rows, columns = torch.meshgrid(
        torch.arange(height // stride), torch.arange(width // stride), indexing="ij"
    )
    return (torch.stack([columns, rows]).reshape(1, 2, -1) + 0.5) * stride


class InferenceModel(nn.Module):
    """The network with the raw YOLOv8 output layout, [1, 4 + 2, cells]. Only local maxima have a score."""

    def __init__(self, network: HeatmapNetwork, height: int = 512, width: int = 640) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("person_cells", _compute_cell_centres(height, width, PERSON_STRIDE))
        self.register_buffer("vehicle_cells", _compute_cell_centres(height, width, VEHICLE_STRIDE))

    def forward(self, images: Tensor) -> Tensor:
        person_maps, vehicle_maps = (maps.float() for maps in self.network(images))
        person_scores = _compute_peak_scores(person_maps[:, 4:5])
        vehicle_scores = _compute_peak_scores(vehicle_maps[:, 4:5])
        person_boxes = decode_boxes(person_maps.flatten(2), self.person_cells, PERSON_STRIDE)
        vehicle_boxes = decode_boxes(vehicle_maps.flatten(2), self.vehicle_cells, VEHICLE_STRIDE)
        person_rows = torch.cat([*person_boxes, person_scores, person_scores * 0], dim=1)
        vehicle_rows = torch.cat([*vehicle_boxes, vehicle_scores * 0, vehicle_scores], dim=1)
        return torch.cat([person_rows, vehicle_rows], dim=2)


def _compute_peak_scores(logits: Tensor) -> Tensor:
    """Return the flattened scores, with 0 for every cell that is not the maximum of its 3×3 neighbourhood."""
    is_peak = logits >= functional.max_pool2d(logits, 3, stride=1, padding=1)
    return (logits.sigmoid() * is_peak).flatten(2)
