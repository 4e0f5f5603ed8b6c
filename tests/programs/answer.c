/* With -DLIBRARY a shared library, and otherwise a program that needs it. */
int answer(void);

#ifdef LIBRARY
int answer(void) { return 42; }
#else
int main(void) { return answer(); }
#endif
