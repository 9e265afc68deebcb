ARG BASE=base
FROM $BASE
RUN pip install --no-cache-dir --root-user-action=ignore ipykernel matplotlib pandas
COPY server.py context.py /opt/interpreter/
COPY kindling_kernel.py /opt/interpreter/helpers/
USER user
WORKDIR /home/user
# Python searches the user's site-packages only if that directory exists at startup.
RUN mkdir -p "$(python3 -m site --user-site)"
