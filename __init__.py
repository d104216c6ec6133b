"""ComfyUI's entry point."""

WEB_DIRECTORY = "web"


async def comfy_entrypoint() -> object:
    from .nodes import WanSprint

    return WanSprint()
