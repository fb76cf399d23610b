"""The derivatives of an op, and how each follows from the others, for either framework.

The derivative of order n at a point is linear in each of n directions, symmetric in them, and
linear in a gradient of the results. A kernel is given all but one of these and returns that one:

    given                       returns
    upstream                    gradients      the backward pass
    a direction                 tangents       the tangent of the forward pass
    upstream and a direction    gradients      the tangent of the backward pass
    two directions              tangents       the tangent of that of the forward pass

So to transpose one is to fill the open place and open another, and to move its point is to add a
direction.
"""

from typing import NamedTuple, Self

from .schema import Items, Signature


class Factors(NamedTuple):
    """What a derivative is linear in. None stands for zeros."""

    upstream: Items = ()
    """A gradient for each differentiable result, or nothing if their tangents are to be found."""
    directions: tuple[Items, ...] = ()
    """Each has a tangent for each input."""

    @property
    def groups(self) -> tuple[Items, ...]:
        return (self.upstream, *self.directions) if self.upstream else self.directions

    @property
    def order(self) -> int:
        return len(self.groups)

    @property
    def flat(self) -> Items:
        return tuple(x for group in self.groups for x in group)

    def holding(self, flat: Items) -> Self:
        """The same groups with other items."""
        items = iter(flat)
        upstream, *directions = (tuple(next(items) for _ in x) for x in (self[0], *self[1]))
        return type(self)(upstream, tuple(directions))

    def along(self, direction: Items) -> Self:
        return self._replace(directions=(*self.directions, direction))

    def filled(self, cotangents: Items) -> Self:
        """With a gradient of what the derivative returns in the open place."""
        return self.along(cotangents) if self.upstream else self._replace(upstream=cotangents)

    def without(self, group: int) -> Self:
        """With that place open."""
        if self.upstream and group == 0:
            return self._replace(upstream=())
        at = group - bool(self.upstream)
        return self._replace(directions=self.directions[:at] + self.directions[at + 1 :])

    def replacing(self, group: int, items: Items) -> Self:
        groups = (*self.groups[:group], items, *self.groups[group + 1 :])
        return self.holding(tuple(x for each in groups for x in each))

    def vanishes(self, op: Signature) -> bool:
        is_flat = op.schema.is_linear and self.order > 1
        return is_flat or any(all(x is None for x in group) for group in self.groups)

    def require_kernel(self, op: Signature) -> None:
        if self.order > 2:
            raise NotImplementedError(f"{op.caller}: third derivatives are not implemented")
        if self.directions and not op.schema.has_tangent:
            raise missing(op.caller)


def missing(name: str) -> NotImplementedError:
    return NotImplementedError(
        f"{name}: second derivatives and forward-mode derivatives are not implemented"
    )


def only_on_cpu(op: Signature) -> NotImplementedError:
    return NotImplementedError(
        f"{op.caller}: second derivatives and forward-mode derivatives run only on the CPU"
    )


def total(terms: list[Items]) -> Items:
    """Adds tuples item by item."""
    columns = ([x for x in column if x is not None] for column in zip(*terms, strict=True))
    return tuple(sum(column[1:], column[0]) if column else None for column in columns)
