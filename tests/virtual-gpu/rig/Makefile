# scripts/virtual-gpu sets OUT, HSA_INCLUDE, HIP_MAJOR, and RTC: the library in which hiprtc is.

SOURCES := $(filter-out hiprtc.cpp probe.cpp,$(wildcard *.cpp))
COPIED := $(OUT)/device.h $(OUT)/enter $(OUT)/load
FLAGS := -std=c++17 -O2 -g1 -fPIC -fno-plt -fno-semantic-interposition -Wall -Wextra \
	-isystem $(HSA_INCLUDE) -DHIP_MAJOR=$(HIP_MAJOR) -DHOST_COMPILER='"$(CXX)"'

all: $(OUT)/libhsa-runtime64.so.1 $(OUT)/$(RTC) $(OUT)/probe $(COPIED)

$(OUT)/%.o: %.cpp $(wildcard *.h)
	$(CXX) $(FLAGS) -c $< -o $@

$(OUT)/libhsa-runtime64.so.1: $(SOURCES:%.cpp=$(OUT)/%.o) exports.map
	$(CXX) -shared $(filter %.o,$^) -o $@ -lasan -pthread \
		-Wl,-soname,$(@F),--version-script=exports.map,--no-undefined

# The real library has the same soname, so this one asks for it as libreal-hiprtc.so. The linker
# takes that name from an empty library.
$(OUT)/$(RTC): hiprtc.cpp recipe.h elf_file.h
	$(CXX) -shared -x c++ /dev/null -o $(OUT)/empty.o -Wl,-soname,libreal-hiprtc.so
	$(CXX) $(FLAGS) -DREAL_LIBRARY='"libreal-hiprtc.so"' -shared $< -o $@ \
		-Wl,-soname,$(@F),--no-as-needed $(OUT)/empty.o

$(OUT)/probe: probe.cpp
	$(CXX) $(FLAGS) $< -o $@

$(COPIED): $(OUT)/%: %
	cp $< $@
