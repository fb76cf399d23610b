// The whole public interface.
#pragma once

#include "attention_grid/accumulate.h"
#include "attention_grid/aft.h"
#include "attention_grid/attention.h"
#include "attention_grid/context.h"
#include "attention_grid/hierarchical.h"
#include "attention_grid/landmark.h"
#include "attention_grid/loss.h"
#include "attention_grid/machine.h"
#include "attention_grid/merge.h"
#include "attention_grid/paged.h"
#include "attention_grid/pattern.h"
#include "attention_grid/plan_cache.h"
#include "attention_grid/rotary.h"
#include "attention_grid/routing.h"
#include "attention_grid/sparse.h"
#include "attention_grid/view.h"
