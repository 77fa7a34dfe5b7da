import pytest

from support.agent_process import BlobScene
from support.camera_server import CameraServer


@pytest.fixture
def blob_scene():
    return BlobScene()


@pytest.fixture
def camera(blob_scene):
    with CameraServer(blob_scene, frames_per_s=10) as server:
        yield server
