#pragma once

namespace attention_grid::test {

/// What test_context() asks for.
inline bool deterministic_calls = false;

}  // namespace attention_grid::test
