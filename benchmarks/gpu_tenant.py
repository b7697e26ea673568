"""A GPU program for `benchmarks.gpu`, which knows nothing of EVRM.

It reads `serve SECONDS`, `train SECONDS` or `job MIB STEPS` a line, and answers each in JSON.
"""

import ctypes
import json
import random
import select
import sys
import time

REQUESTS_A_SECOND = 60
_PIECE_MIB = 256


class Transformer:
    """Twelve layers in PyTorch, launched eagerly or as one graph."""

    def __init__(self, graphs, device="cuda", width=768):
        import torch

        torch.manual_seed(0)
        self._torch, self._device = torch, device
        layer = torch.nn.TransformerEncoderLayer(width, 12, 4 * width, 0.0, batch_first=True)
        model = torch.nn.TransformerEncoder(layer, 12, enable_nested_tensor=False)
        model = model.to(device, torch.bfloat16)
        small, large = (
            torch.randn(batch, 512, width, device=device, dtype=torch.bfloat16) for batch in (8, 32)
        )
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

        def infer():
            with torch.no_grad():
                model(small)

        def learn():
            optimizer.zero_grad(set_to_none=False)
            model(large).square().mean().backward()
            optimizer.step()

        self._infer, self._learn = (self._captured(f) if graphs else f for f in (infer, learn))

    def _captured(self, function):
        cuda = self._torch.cuda
        with cuda.stream(cuda.Stream()):
            for _ in range(3):
                function()
        cuda.synchronize()
        with cuda.graph(graph := cuda.CUDAGraph()):
            function()
        return graph.replay

    def request(self):
        self._infer()
        self._torch.get_device_module(self._device).synchronize()

    def step(self):
        self._learn()
        self._torch.get_device_module(self._device).synchronize()

    def piece(self, number):
        size = (_PIECE_MIB << 18,)
        return self._torch.full(size, number, dtype=self._torch.int32, device=self._device)

    def is_intact(self, piece, number):
        return piece.min().item() == piece.max().item() == number


class StandIn:
    """Kernels of about the same lengths, on the tests' stand-in driver."""

    def __init__(self, graphs):
        self._cuda, self._graphs, context = ctypes.CDLL("libcuda.so.1"), graphs, ctypes.c_void_p()
        self._cuda.cuInit(0)
        self._cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        self._cuda.cuCtxSetCurrent(context)

    def _run(self, kernels, length_us):
        if self._graphs:
            self._cuda.cuGraphLaunch(ctypes.c_void_p(kernels * length_us), None)
        for _ in range(0 if self._graphs else kernels):
            self._cuda.cuLaunchKernel(ctypes.c_void_p(length_us), *[None] * 10)
        self._cuda.cuCtxSynchronize()

    def request(self):
        self._run(10, 500)

    def step(self):
        self._run(100, 500)

    def piece(self, number):
        pointer = ctypes.c_ulonglong()
        return self._cuda.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(_PIECE_MIB << 20))

    def is_intact(self, piece, number):
        return piece == 0  # it holds no data, so only the allocation's result is known


def serve(program, seconds):
    """Requests come one at a time, after pauses of random length."""
    arrivals, latencies_s = random.Random(0), []
    for _ in range(round(seconds * REQUESTS_A_SECOND)):
        time.sleep(arrivals.uniform(0, 2 / REQUESTS_A_SECOND - 0.01))
        began_s = time.monotonic()
        program.request()
        latencies_s.append(time.monotonic() - began_s)
    return {"p99_s": sorted(latencies_s)[int(0.99 * len(latencies_s))]}


def train(program, seconds):
    """It stops at the end of its time, or as soon as there is another line to read."""
    ends_s = [time.monotonic()]
    while ends_s[-1] < ends_s[0] + seconds and not select.select([sys.stdin], [], [], 0)[0]:
        program.step()
        ends_s.append(time.monotonic())
    return {"steps_a_second": (len(ends_s) - 1) / (ends_s[-1] - ends_s[0]), "ends_s": ends_s}


def job(program, mib, steps):
    pieces = [program.piece(number) for number in range(int(mib) // _PIECE_MIB)]
    for _ in range(int(steps)):
        program.step()
    intact = all(program.is_intact(piece, number) for number, piece in enumerate(pieces))
    return {"intact": intact, "end_s": time.monotonic()}


def main():
    program = (StandIn if "stand-in" in sys.argv else Transformer)("graphs" in sys.argv)
    program.request()
    program.step()
    print("{}", flush=True)
    for verb, *numbers in (line.split() for line in sys.stdin if line.strip()):
        work = {"serve": serve, "train": train, "job": job}[verb]
        print(json.dumps(work(program, *map(float, numbers))), flush=True)
        if work is job:
            return


if __name__ == "__main__":
    main()
