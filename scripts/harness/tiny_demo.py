"""The demo on a tiny random Wan."""

from .environment import DEV
from .examples import FIRST, load_example, make_video
from .server import Server
from .tiny_files import shrink, write_start_image, write_tiny_files

if __name__ == "__main__":
    print("This demo uses a tiny Wan with random weights, so its video is noise. For a real one, see --server.")
    models = DEV / "demo" / "models"
    write_tiny_files(models)
    with Server(DEV / "demo" / "server", models, ["--cpu"], {}) as server:
        write_start_image(server.base / "input")
        make_video(server, shrink(load_example(FIRST)))
