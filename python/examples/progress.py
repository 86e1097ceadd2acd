"""The progress bar of the examples."""

import sys
import time

import briki


class Progress:
    """Redraws one line on a terminal, and prints ten lines in all elsewhere."""

    def __init__(self, title: str, steps: int) -> None:
        self.title, self.steps = title, steps
        self.step = self.images = 0
        self.start = self.drawn = time.perf_counter()

    def advance(self, images: int, loss: briki.Tensor) -> None:
        self.step += 1
        self.images += images
        live, last = sys.stdout.isatty(), self.step == self.steps
        due = time.perf_counter() > self.drawn + 0.2 if live else self.step % -(-self.steps // 10) == 0
        if not (due or last):
            return
        value = loss.item()  # waits for the device, so only when there is something to show
        self.drawn = time.perf_counter()
        seconds, bar = self.drawn - self.start, "#" * (30 * self.step // self.steps)
        figures = f"loss {value:.4f}  {self.images / seconds:,.0f} images/s  {seconds:.0f} s"
        line = f"{self.title} [{bar:<30}] {self.step}/{self.steps}  {figures}"
        print(f"\r{line}  " if live else line, end="" if live and not last else "\n", flush=True)
