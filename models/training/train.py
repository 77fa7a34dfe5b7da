"""Train the starter on one core: python models/training/train.py HIT_UAV_DIRECTORY CHECKPOINT

Training has a fixed number of steps, divided into rounds. Each round has its own seed and ends with a
checkpoint, so an interrupted run resumes with the same result as an uninterrupted one.
"""

import argparse
import time
from pathlib import Path
from random import Random

import cv2
import evaluation
import numpy as np
import torch
from dataset import load_real_frames, read_split_days, render_simulated_frames
from loss import compute_total_loss
from mosaic import DayBalancedSampler, MosaicSampler
from network import HeatmapNetwork, InferenceModel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

SEED = 0
ROUND_COUNT, STEPS_PER_ROUND, BATCH_SIZE = 13, 2400, 3
WARMUP_STEPS = 200
PEAK_LEARNING_RATE = 2e-3
EMA_INTERVAL_STEPS = 8


class Trainer:
    """Holds the network, the exponential moving average (EMA) of its weights, and the optimizers."""

    def __init__(self) -> None:
        torch.manual_seed(SEED)
        self.network = HeatmapNetwork()
        self.ema = AveragedModel(self.network, multi_avg_fn=get_ema_multi_avg_fn(0.985), use_buffers=True)
        parameters = list(self.network.named_parameters())
        matrices = [value for name, value in parameters if name.endswith("matrix")]
        other_parameters = [value for name, value in parameters if not name.endswith("matrix")]
        self.optimizers = [
            torch.optim.Muon(matrices, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(other_parameters, weight_decay=0.0, fused=True),
        ]
        self.completed_rounds = 0

    def train_round(self, sampler: MosaicSampler, rng: Random) -> float:
        """Run STEPS_PER_ROUND steps and return their mean loss."""
        first_step = self.completed_rounds * STEPS_PER_ROUND
        losses = [
            self._train_step(step, sampler, rng) for step in range(first_step, first_step + STEPS_PER_ROUND)
        ]
        self.completed_rounds += 1
        return float(np.mean(losses))

    def _train_step(self, step: int, sampler: MosaicSampler, rng: Random) -> float:
        mosaics = [sampler.sample_mosaic(rng) for _ in range(BATCH_SIZE)]
        images = torch.from_numpy(np.stack([mosaic.image for mosaic in mosaics])[..., None])
        with torch.autocast("cpu", torch.bfloat16):
            person_maps, vehicle_maps = self.network(images.permute(0, 3, 1, 2))
        loss = compute_total_loss(person_maps, vehicle_maps, mosaics)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), 5.0)
        learning_rate = PEAK_LEARNING_RATE * min(
            (step + 1) / WARMUP_STEPS, 1 - step / (ROUND_COUNT * STEPS_PER_ROUND)
        )
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = learning_rate
            optimizer.step()
            optimizer.zero_grad()
        if step % EMA_INTERVAL_STEPS == 0:
            self.ema.update_parameters(self.network)
        return loss.item()

    def build_inference_model(self) -> InferenceModel:
        """Wrap the EMA weights, without copying them, in a model in evaluation mode."""
        return InferenceModel(self.ema.module).eval()

    def save_checkpoint(self, path: Path) -> None:
        components = [self.network, self.ema, *self.optimizers]
        torch.save((self.completed_rounds, [component.state_dict() for component in components]), path)

    def load_checkpoint(self, path: Path) -> None:
        self.completed_rounds, states = torch.load(path)
        for component, state in zip([self.network, self.ema, *self.optimizers], states, strict=True):
            component.load_state_dict(state)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hit_uav", type=Path)
    parser.add_argument("checkpoint", type=Path)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)

    trainer = Trainer()
    if arguments.checkpoint.exists():
        trainer.load_checkpoint(arguments.checkpoint)
    training_frames = load_real_frames(arguments.hit_uav, read_split_days("training"))
    validation_frames = {
        day: load_real_frames(arguments.hit_uav, [day]) for day in read_split_days("validation")
    }
    simulated_frames = render_simulated_frames()
    sampler = MosaicSampler(training_frames + simulated_frames)
    while trainer.completed_rounds < ROUND_COUNT:
        start_s = time.process_time()
        rng = Random(f"{SEED} {trainer.completed_rounds}")
        if trainer.completed_rounds:
            mining_frames = rng.sample(training_frames, 450) + rng.sample(simulated_frames, 25)
            sampler.hard_negatives = DayBalancedSampler(
                evaluation.find_false_positives(trainer.build_inference_model(), mining_frames)
            )
        loss = trainer.train_round(sampler, rng)
        trainer.save_checkpoint(arguments.checkpoint)
        ap50 = {
            day: evaluation.compute_ap50(trainer.build_inference_model(), frames)
            for day, frames in validation_frames.items()
        }
        elapsed_s = time.process_time() - start_s
        print(
            f"round {trainer.completed_rounds}: loss {loss:.3f}, AP50 {ap50}, {elapsed_s:.0f} s", flush=True
        )


if __name__ == "__main__":
    main()
