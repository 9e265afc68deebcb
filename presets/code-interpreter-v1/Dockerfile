ARG BASE=base
FROM $BASE
RUN pip install --no-cache-dir --root-user-action=ignore ipykernel matplotlib pandas
RUN command -v node || { apt-get update -qq && apt-get install -qq --no-install-recommends nodejs \
    && apt-get clean; }
COPY server.py context.py process_context.py repl.js imports.js /opt/interpreter/
COPY kindling_kernel.py /opt/interpreter/helpers/
USER user
WORKDIR /home/user
# Python searches the user's site-packages only if that directory exists at startup.
RUN mkdir -p "$(python3 -m site --user-site)"
