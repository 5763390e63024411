"""A CPU runtime that overlaps steps as a GPU does."""


class Event:
    """A device event that completes only when it is waited for."""

    waited = False

    def query(self):
        return self.waited

    def synchronize(self):
        self.waited = True


def as_a_gpu(model):
    """Makes the CPU's runtime keep a step in flight, and pad decode steps to buckets."""

    def pad(shape):
        if shape.long_tokens:
            return None
        rows = 1 << (shape.rows - 1).bit_length()
        tokens = rows * shape.short_tokens
        return shape._replace(tokens=tokens, rows=rows, short_rows=rows, outputs=tokens)

    model.ops.runtime.record_event = Event
    model.ops.runtime.bucket = pad
