"""Lets PARL 2.2.1 import beside a current pyarrow and a current protobuf, and changes neither of them.

Importing this module installs a hook that acts on three of PARL's modules as they load. PARL's own `xparl`
command, and a program that imports `parl` first, need the hook before they have imported parl_agents. So
the installation also copies this file to site-packages, where `parl_agents.pth` imports it as Python starts.
That is why it imports next to nothing at the top.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType


class _Communication(SourceFileLoader):
    """PARL serialises with functions that pyarrow has dropped, or with cloudpickle if it finds no pyarrow."""

    def exec_module(self, module: ModuleType) -> None:
        loaded = sys.modules.get("pyarrow")
        sys.modules["pyarrow"] = None  # type: ignore[assignment]
        try:
            super().exec_module(module)
        finally:
            del sys.modules["pyarrow"]
            if loaded:
                sys.modules["pyarrow"] = loaded


class _Utils(SourceFileLoader):
    """A worker refuses a master with another version of pyarrow, which no longer matters to either."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        get_version = module.get_version
        vars(module)["get_version"] = lambda name: None if name == "pyarrow" else get_version(name)


class _Heartbeats(SourceFileLoader):
    """Protobuf refuses code from as old a compiler as PARL's, so the same two messages are made here."""

    def exec_module(self, module: ModuleType) -> None:
        from google.protobuf import descriptor_pb2, message_factory

        field = descriptor_pb2.FieldDescriptorProto
        file = descriptor_pb2.FileDescriptorProto(name="heartbeat.proto", syntax="proto3")
        request, reply = file.message_type.add(name="Request"), file.message_type.add(name="Reply")
        for message, name, number, kind in (
            (request, "client_id", 1, field.TYPE_STRING),
            (request, "tag", 2, field.TYPE_BYTES),
            (request, "instance_id", 4, field.TYPE_STRING),
            (request, "extra_msg", 8, field.TYPE_STRING),
            (reply, "tag", 1, field.TYPE_BYTES),
        ):
            message.field.add(name=name, number=number, type=kind, label=field.LABEL_OPTIONAL)
        vars(module).update(message_factory.GetMessages([file]))


_LOADERS = {
    "parl.remote.communication": _Communication,
    "parl.remote.utils": _Utils,
    "parl.remote.grpc_heartbeat.heartbeat_pb2": _Heartbeats,
}


class _Finder:
    def find_spec(self, name: str, path: "list[str] | None", target: object = None) -> "ModuleSpec | None":
        spec = PathFinder.find_spec(name, path) if name in _LOADERS else None
        if spec:
            spec.loader = _LOADERS[name](name, str(spec.origin))
        return spec


def reload_if_bare() -> None:
    """Give Paddle's classes to a PARL that was imported before us, as in each job of xparl's own workers.

    PARL reads `PARL_BACKEND` only as it loads. Without it, it has no `Model` beside Paddle 3.
    """
    if (parl := sys.modules.get("parl")) and hasattr(parl, "algorithms") and not hasattr(parl, "Model"):
        from parl_agents._runtime import silent_logs

        with silent_logs():
            importlib.reload(parl)
            importlib.reload(parl.algorithms)


sys.meta_path.insert(0, _Finder())  # type: ignore[arg-type]
