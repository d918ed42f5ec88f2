# Usage: cmake -DBINARY=FILE -P SetSearchPath.cmake
# Makes a program or library search only its own folder and ../lib. Conda's compiler adds its
# environment to every search path, and the LibTorch there would be loaded in place of the right one.
file(RPATH_SET FILE ${BINARY} NEW_RPATH "$ORIGIN:$ORIGIN/../lib")
