# Three daemons that serve the same data over encrypted TCP. Valid by the schema, but it has never
# met a cluster. It needs your image, a volume claim `datasets` and a secret `dataserver-keys`:
# see docs/deploy.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: dataserver
data:
  config.toml: |
    listen = ["local", "tcp://0.0.0.0:5555"]
    http = "0.0.0.0:9100"

    [datasets.train]
    path = "/data/train"
---
# Headless, since a Loader shares out its requests itself and so needs a name for each daemon.
apiVersion: v1
kind: Service
metadata:
  name: dataserver
spec:
  clusterIP: None
  selector: {app: dataserver}
  ports:
    - {name: batches, port: 5555}
    - {name: http, port: 9100}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: dataserver
spec:
  serviceName: dataserver
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: dataserver}
  template:
    metadata:
      labels: {app: dataserver}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001 # lets the daemon read its key
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: dataserver}
      containers:
        - name: dataserver
          image: registry.example/dataserver
          args: [serve, /etc/dataserver/config.toml, /keys/allow.toml, --log-format=json]
          env:
            - {name: DATASERVER_KEY, value: /keys/daemon.key_secret}
            - {name: DATASERVER_RUNTIME_DIR, value: /tmp/dataserver}
          ports:
            - {name: batches, containerPort: 5555}
            - {name: http, containerPort: 9100}
          resources: # the daemon sizes its workers and its memory budget from the limits
            limits: {cpu: "8", memory: 16Gi}
          startupProbe: # a large dataset is indexed when it is first served
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 720
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: true}
            - {name: config, mountPath: /etc/dataserver, readOnly: true}
            - {name: keys, mountPath: /keys, readOnly: true}
            - {name: cache, mountPath: /var/cache/dataserver}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: datasets, readOnly: true}
        - name: config
          configMap: {name: dataserver}
        - name: keys
          secret: {secretName: dataserver-keys, defaultMode: 0440}
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
