// Takes the page faults of new outputs ahead of the tasks that write them.
#pragma once

#include "core/call.h"

namespace attention_grid {

/// The first write to a huge page clears all of it, and every thread that gets there meanwhile
/// clears one too, only to throw it away. So where all tasks start on the same pages, the workers
/// share out the pages first: they write a 0 to the first column of head 0 in a few rows.
///
/// It passes over tensors that are absent or small, and those whose heads do not share their pages.
void touch_pages(const Strided* outputs, int count, Extents extents, int workers, const Call& call);

}  // namespace attention_grid
