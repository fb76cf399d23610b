target_sources(attention_grid PRIVATE absent.cpp)
